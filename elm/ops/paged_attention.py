"""Attention over a paged cache, for generation: the flat tokens of many sequences in one call."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from elm.ops.attention import kv_head_copies
from elm.ops.contract import contract
from elm.ops.kv_cache import KVCache, read, write
from elm.ops.native import attention as native
from elm.ops.paged_kernels import choose_kernel
from elm.ops.runtime import Runtime
from elm.ops.scoring import MASKED, Scoring

__all__ = ["KVCache", "attend_paged", "paged_reference"]

QUERY_BLOCK, KEY_BLOCK = 64, 128


def attend_paged(
    q: Float[Array, "tokens heads dim"],
    k: Float[Array, "tokens kv_heads dim"],
    v: Float[Array, "tokens kv_heads dim"],
    cache: KVCache,
    layer: Int[Array, ""],
    window: Int[Array, ""],
    scoring: Scoring,
    runtime: Runtime,
) -> tuple[Float[Array, "tokens heads dim"], KVCache]:
    """Write the new keys and values, then let each token see its sequence up to itself, as far as `window` reaches."""
    layout = runtime.layout

    def attend_shard(
        q: Array, k: Array, v: Array, cache: KVCache, layer: Array, window: Array
    ) -> tuple[Array, KVCache]:
        if runtime.dtype != jnp.float16 and native.serves(q, layout.platform):
            return native.paged_attention(q, k, v, cache, layer, window, scoring)
        q, k, v = (x.astype(runtime.dtype) for x in (q, k, v))
        cache = write(cache, layer, k, v)
        attend = choose_kernel(layout.platform, paged_reference, q, cache, scoring, runtime.precision)
        return attend(q, cache, layer, window, scoring, runtime.precision), cache

    copies = kv_head_copies(q.shape[1], k.shape[1], layout.ways("heads"))
    k, v = (jnp.repeat(x, copies, axis=1) for x in (k, v))
    heads, whole = layout.spec((None, "heads", None), q.shape), PartitionSpec()
    pool = PartitionSpec(None, None, None, heads[1])
    parts = KVCache(pool, None if cache.scales is None else pool, whole, whole, whole)  # type: ignore[arg-type]
    attend = layout.on_shards(attend_shard, (heads, heads, heads, parts, whole, whole), (heads, parts))
    return attend(q, k, v, cache, layer, window)


def paged_reference(
    q: Float[Array, "tokens heads dim"], cache: KVCache, layer: Array, window: Array, scoring: Scoring, precision: str
) -> Float[Array, "tokens heads dim"]:
    """Plain XLA, over a cache that holds this step's tokens already. Its loops run as far as the real lengths."""
    count, wide = len(q), min(len(q), QUERY_BLOCK)
    padded = jnp.pad(q, ((0, wide), (0, 0), (0, 0)))

    def attend_block(size: int, seq: Array, block: Array, mixed: Array) -> Array:
        start, end = cache.query_starts[seq] + block * size, cache.query_starts[seq + 1]
        queries = jax.lax.dynamic_slice_in_dim(padded, start, size)
        positions = cache.kv_lengths[seq] - end + start + jnp.arange(size)
        result = _attend_queries(queries, positions, cache, seq, layer, window, scoring, precision)
        # What lies past the sequence's end belongs to a later one, which overwrites it, or is padding.
        result = jnp.where((start + jnp.arange(size) < end)[:, None, None], result, 0)
        return jax.lax.dynamic_update_slice_in_dim(mixed, result, start, 0)

    def attend_sequence(seq: Array, mixed: Array) -> Array:
        length = cache.query_starts[seq + 1] - cache.query_starts[seq]
        mixed = jax.lax.fori_loop(0, (length == 1).astype(jnp.int32), partial(attend_block, 1, seq), mixed)
        if wide == 1:
            return mixed
        return jax.lax.fori_loop(0, -(-length // wide) * (length > 1), partial(attend_block, wide, seq), mixed)

    used = (cache.query_starts[:-1] < cache.query_starts[-1]).sum()
    return jax.lax.fori_loop(0, used, attend_sequence, jnp.zeros(padded.shape, jnp.float32))[:count].astype(q.dtype)


def _attend_queries(
    q: Float[Array, "queries heads dim"],
    positions: Int[Array, "queries"],
    cache: KVCache,
    seq: Array,
    layer: Array,
    window: Array,
    scoring: Scoring,
    precision: str,
) -> Float[Array, "queries heads dim"]:
    page_size, slots = cache.pool.shape[2:4]
    pages = max(KEY_BLOCK // page_size, 1)
    size, length = pages * page_size, cache.kv_lengths[seq]
    grouped = q.reshape(len(q), slots // 2, -1, q.shape[-1]).swapaxes(0, 1)

    def add_keys(block: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, mixed = state
        keys = block * size + jnp.arange(size)
        rows = read(cache, layer, cache.page_table.at[seq, block * pages + jnp.arange(pages)].get(mode="clip"), q.dtype)
        # Past the sequence's end a page holds anything, and a weight of 0 would not cancel a NaN.
        rows = jnp.where((keys < length)[:, None, None], rows, 0).reshape(size, -1, 2, q.shape[-1])
        k, v = rows.transpose(2, 1, 0, 3)
        distance = (positions[:, None] - keys)[:, None]
        scores = scoring(contract("hqgd,hkd->hqgk", grouped, k, precision))
        scores = jnp.where((distance >= 0) & (distance < window), scores, MASKED)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        mixed = mixed * decay + contract("hqgk,hkd->hqgd", weights.astype(q.dtype), v, precision)
        return new_peak, total * decay + weights.sum(-1, keepdims=True), mixed

    column = jnp.zeros((*grouped.shape[:-1], 1), jnp.float32)
    first, last = (positions[0] + 1 - window).clip(0) // size, jnp.minimum(positions[-1], length - 1) // size
    start = column + MASKED, column, jnp.zeros(grouped.shape, jnp.float32)
    _, total, mixed = jax.lax.fori_loop(first, last + 1, add_keys, start)
    return (mixed / total).swapaxes(0, 1).reshape(q.shape)
