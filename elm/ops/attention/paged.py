"""Attention over a paged KV cache, for generation. One call takes the flattened tokens of many sequences."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from elm.ops.attention import xla
from elm.ops.attention.backends import choose_backend
from elm.ops.attention.kv_cache import KVCache, NewRows, StoredHeads, gather, kv_head_copies, write
from elm.ops.attention.spec import NO_WINDOW, Attended, CallSpec, Mask, Scoring, with_sinks
from elm.ops.common import Ids, StepHeads, TokenMask, locate_tokens
from elm.ops.runtime import Runtime
from elm.ops.scopes import kernel_scope


def image_ends(is_image: TokenMask, segment_ids: Ids) -> Ids:
    """Return the exclusive end of the keys that each token sees: the end of its image, or its index + 1."""
    length = is_image.shape[1]
    continues = is_image & jnp.roll(is_image, -1, axis=1) & (segment_ids == jnp.roll(segment_ids, -1, axis=1))
    return jax.lax.cummin(jnp.where(continues, length, jnp.arange(length) + 1), axis=1, reverse=True)


def with_later_keys(
    attended: Attended, spec: CallSpec, q: Array, cache: KVCache, layer: Array, ends: Int[Array, "tokens"]
) -> Attended:
    """Add attention to an image's later keys, which causal kernels skip. The `cache` has this step's keys."""
    (output, lse), count, page_size = attended, len(q), cache.pool.shape[2]
    assert lse is not None
    seqs, positions = locate_tokens(cache.query_starts, cache.kv_lengths, count)
    place = layer, cache.page_table[seqs, positions.clip(0) // page_size], positions % page_size
    rows = gather(cache, place, spec.dtype)
    rows = jnp.where(positions[:, None, None] >= 0, rows, 0)
    following = jnp.arange(count) + 1
    looks_ahead = ends > following
    spans = (following - ~looks_ahead)[None], ends[None]
    scoring = replace(spec.scoring, causal=False, window=NO_WINDOW)
    over_rows = replace(spec, scoring=scoring, page_size=None, kv_format=None, keys=count)
    mask = Mask(spans, jnp.ones((1, count), jnp.int32))
    later, later_lse = xla.attend_blockwise(over_rows, q[None], rows[None, :, 0::2], rows[None, :, 1::2], mask)
    assert later_lse is not None
    total = jnp.where(looks_ahead[:, None], jnp.logaddexp(lse, later_lse[0]), lse)
    share = jnp.where(looks_ahead[:, None], jnp.exp(later_lse[0] - total), 0)[..., None]
    return (output * (1 - share) + later[0] * share).astype(output.dtype), total


def attend_paged(
    q: StepHeads,
    new: NewRows,
    cache: KVCache,
    layer: Int[Array, ""],
    scoring: Scoring,
    runtime: Runtime,
    *,
    kv_heads: int,
    sinks: Float[Array, "heads"] | None = None,
    bias: Float[Array, "heads distances"] | None = None,
    ends: Int[Array, "tokens"] | None = None,
) -> tuple[StepHeads, KVCache]:
    """Write the `new` rows, then let each token see its sequence: up to itself if `scoring` is causal, or else whole.

    `bias` is added to the score of a key that lies so far back. Its last column serves all greater distances.
    With `ends`, each token also sees the step's later tokens up to there.
    """
    layout = runtime.layout
    latent, all_heads = cache.pool.shape[3] == 1, q.shape[1]
    copies = 1 if latent else kv_head_copies(all_heads, kv_heads, layout.ways("heads"))

    def attend_shard(
        q: Array, new: NewRows, cache: KVCache, layer: Array, *optional: Array | None
    ) -> tuple[Array, KVCache]:
        (sinks, bias, ends), (_, count, size) = optional, q.shape
        stored = StoredHeads(
            count * kv_heads * copies // all_heads, size, cache.pool.shape[3] // 2, cache.pool.shape[4]
        )
        is_padded = not latent and stored[:2] != stored[2:]
        if is_padded:
            q, new = stored.queries(q), tuple(map(stored.rows, new))
            sinks, bias = (None if x is None else stored.padded(x, 0) for x in (sinks, bias))
        spec = CallSpec(
            platform=layout.platform,
            dtype=runtime.dtype,
            precision=runtime.precision,
            heads=q.shape[1],
            kv_heads=1 if latent else cache.pool.shape[3] // 2,
            head_size=q.shape[2],
            scoring=scoring,
            biased=bias is not None,
            needs_lse=sinks is not None or ends is not None,
            page_size=cache.pool.shape[2],
            kv_format=cache.format,
            latent=latent,
            queries=len(q),
            pool_pages=cache.pool.shape[:2],
            table_shape=cache.page_table.shape,
        )
        backend = choose_backend(spec)
        with kernel_scope(backend.name):
            attended, cache = backend.attend(spec, q, new, cache, layer, bias)
        if ends is not None:
            attended = with_later_keys(attended, spec, q, cache, layer, ends)
        output = with_sinks(attended, sinks)
        return stored.outputs(output)[:, :count] if is_padded else output, cache

    heads, whole = layout.spec((None, "heads", None), q.shape), PartitionSpec()
    by_head = PartitionSpec(heads[1])
    # All heads share a latent, so every device holds it whole.
    rows, pool = (whole, whole) if latent else (heads, PartitionSpec(None, None, None, heads[1]))
    caches = KVCache(pool, None if cache.scales is None else pool, whole, whole, whole)  # type: ignore[arg-type]
    sharded = layout.on_shards(attend_shard, (heads, rows, caches, whole, by_head, by_head, whole), (heads, caches))
    new = tuple(jnp.repeat(x, copies, axis=1) for x in new)
    return sharded(q, new, cache, layer, sinks, bias, ends)


def write_paged(k: Array, v: Array, cache: KVCache, layer: Int[Array, ""], runtime: Runtime) -> KVCache:
    """Store keys and values that no query reads yet."""
    copies = cache.pool.shape[3] // (2 * k.shape[1])
    return write(cache, layer, tuple(jnp.repeat(x, copies, axis=1) for x in (k, v)), runtime.dtype)
