"""Attention to later tokens of the same image, in a step over pages. Kernels are causal; this adds the rest."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from elm.ops.attention import blockwise
from elm.ops.attention.kv_cache import KVCache, gather
from elm.ops.attention.spec import NO_WINDOW, Attended, CallSpec, Mask
from elm.ops.ragged import locate_tokens


def image_ends(is_image: Bool[Array, "batch seq"], segment_ids: Int[Array, "batch seq"]) -> Int[Array, "batch seq"]:
    """For each token, the exclusive end of the keys that it sees: the end of its image, or its own index + 1."""
    length = is_image.shape[1]
    continues = is_image & jnp.roll(is_image, -1, axis=1) & (segment_ids == jnp.roll(segment_ids, -1, axis=1))
    return jax.lax.cummin(jnp.where(continues, length, jnp.arange(length) + 1), axis=1, reverse=True)


def with_later_keys(
    attended: Attended, spec: CallSpec, q: Array, cache: KVCache, layer: Array, ends: Int[Array, "tokens"]
) -> Attended:
    """Merge in attention to the later keys, by the two log-sum-exps. The `cache` holds this step's keys already."""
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
    over_rows = replace(spec, scoring=scoring, page_size=None, int8=False, keys=count)
    mask = Mask(spans, jnp.ones((1, count), jnp.int32))
    later, later_lse = blockwise.attend(over_rows, q[None], rows[None, :, 0::2], rows[None, :, 1::2], mask)
    assert later_lse is not None
    total = jnp.where(looks_ahead[:, None], jnp.logaddexp(lse, later_lse[0]), lse)
    share = jnp.where(looks_ahead[:, None], jnp.exp(later_lse[0] - total), 0)[..., None]
    return (output * (1 - share) + later[0] * share).astype(output.dtype), total
