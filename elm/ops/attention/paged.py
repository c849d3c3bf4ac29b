"""Attention over a paged cache, for generation: the flat tokens of many sequences in one call."""

import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from elm.ops.attention.ahead import with_later_keys
from elm.ops.attention.backends import choose_backend
from elm.ops.attention.kv_cache import KVCache, NewRows, kv_head_copies, write
from elm.ops.attention.spec import CallSpec, Scoring, with_sinks
from elm.ops.runtime import Runtime
from elm.ops.scopes import kernel_scope


def attend_paged(
    q: Float[Array, "tokens heads dim"],
    new: NewRows,
    cache: KVCache,
    layer: Int[Array, ""],
    scoring: Scoring,
    runtime: Runtime,
    *,
    sinks: Float[Array, "heads"] | None = None,
    bias: Float[Array, "heads distances"] | None = None,
    ends: Int[Array, "tokens"] | None = None,
) -> tuple[Float[Array, "tokens heads dim"], KVCache]:
    """Write the `new` rows, then let each token see its sequence: up to itself if `scoring` is causal, or else whole.

    `bias` is added to the score of a key that lies so far back. Its last column serves all greater distances.
    With `ends`, each token also sees the step's later tokens up to there.
    """
    layout = runtime.layout
    latent = cache.pool.shape[3] == 1

    def attend_shard(
        q: Array,
        new: NewRows,
        cache: KVCache,
        layer: Array,
        sinks: Array | None,
        bias: Array | None,
        ends: Array | None,
    ) -> tuple[Array, KVCache]:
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
            int8=cache.scales is not None,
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
        return with_sinks(attended, sinks), cache

    heads, whole = layout.spec((None, "heads", None), q.shape), PartitionSpec()
    by_head = PartitionSpec(heads[1])
    # All heads share a latent, so every device holds it whole.
    rows, pool = (whole, whole) if latent else (heads, PartitionSpec(None, None, None, heads[1]))
    caches = KVCache(pool, None if cache.scales is None else pool, whole, whole, whole)  # type: ignore[arg-type]
    sharded = layout.on_shards(attend_shard, (heads, rows, caches, whole, by_head, by_head, whole), (heads, caches))
    if not latent:
        new = tuple(jnp.repeat(x, kv_head_copies(q.shape[1], x.shape[1], layout.ways("heads")), axis=1) for x in new)
    return sharded(q, new, cache, layer, sinks, bias, ends)


def write_paged(k: Array, v: Array, cache: KVCache, layer: Int[Array, ""], runtime: Runtime) -> KVCache:
    """Store keys and values that no query reads yet."""
    copies = cache.pool.shape[3] // (2 * k.shape[1])
    return write(cache, layer, tuple(jnp.repeat(x, copies, axis=1) for x in (k, v)), runtime.dtype)
