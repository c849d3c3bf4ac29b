"""Paged attention in plain XLA. Its loops run as far as the real lengths."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from elm.ops.attention.kv_cache import KVCache, NewRows, read, write
from elm.ops.attention.spec import MASKED, Attended, CallSpec
from elm.ops.common import StepHeads, contract

QUERY_BLOCK, KEY_BLOCK = 64, 128
# Keys that one iteration of the batched loop gathers, over all sequences.
_GATHERED_KEYS = 2**15
Results = tuple[Array, Array]


def supports(spec: CallSpec) -> bool:
    return spec.paged


def supports_batched(spec: CallSpec) -> bool:
    return spec.paged and spec.platform != "cpu"


def attend(
    spec: CallSpec, q: StepHeads, new: NewRows, cache: KVCache, layer: Array, bias: Array | None, batched: bool = False
) -> tuple[Attended, KVCache]:
    """`batched` suits accelerators, where each loop iteration is costly: all decodes run at once, in larger blocks."""
    cache = write(cache, layer, new, spec.dtype)
    query_block, key_block = (256, 1024) if batched else (QUERY_BLOCK, KEY_BLOCK)
    count, wide = len(q), min(len(q), query_block)
    padded = jnp.pad(q.astype(spec.dtype), ((0, wide), (0, 0), (0, 0)))

    def attend_block(size: int, seq: Array, block: Array, results: Results) -> Results:
        start, end = cache.query_starts[seq] + block * size, cache.query_starts[seq + 1]
        queries = jax.lax.dynamic_slice_in_dim(padded, start, size)
        positions = cache.kv_lengths[seq] - end + start + jnp.arange(size)
        output, lse = _attend_queries(spec, key_block, cache, layer, bias, queries, positions, seq)
        # What lies past the sequence's end belongs to a later one, which overwrites it, or is padding.
        in_sequence = (start + jnp.arange(size) < end)[:, None]
        parts = jnp.where(in_sequence[..., None], output, 0), jnp.where(in_sequence, lse, 0)
        return jax.tree.map(partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=0), results, parts)

    def attend_sequence(seq: Array, results: Results) -> Results:
        length = cache.query_starts[seq + 1] - cache.query_starts[seq]
        if not batched:
            results = jax.lax.fori_loop(0, (length == 1).astype(jnp.int32), partial(attend_block, 1, seq), results)
        if wide == 1:
            return results
        return jax.lax.fori_loop(0, -(-length // wide) * (length > 1), partial(attend_block, wide, seq), results)

    results = jnp.zeros(padded.shape), jnp.zeros(padded.shape[:-1])
    if batched:
        prefills = jnp.diff(cache.query_starts) > 1
        seqs = jnp.flatnonzero(prefills, size=len(prefills))
        results = jax.lax.fori_loop(0, prefills.sum(), lambda index, sums: attend_sequence(seqs[index], sums), results)
        results = _with_decodes(spec, cache, layer, bias, padded, results)
    else:
        used = (cache.query_starts[:-1] < cache.query_starts[-1]).sum()
        results = jax.lax.fori_loop(0, used, attend_sequence, results)
    return (results[0][:count].astype(spec.dtype), results[1][:count]), cache


attend_batched = partial(attend, batched=True)


def _with_decodes(
    spec: CallSpec, cache: KVCache, layer: Array, bias: Array | None, q: Array, results: Results
) -> Results:
    decodes = jnp.diff(cache.query_starts) == 1
    # Each sequence in use has at least one token, and those come first.
    seqs = jnp.arange(min(len(decodes), len(q)))
    tokens = jnp.where(decodes[seqs], cache.query_starts[seqs], len(q))
    cache = cache._replace(kv_lengths=cache.kv_lengths * decodes)
    key_block = min(max(_GATHERED_KEYS // len(seqs), KEY_BLOCK), 2048)
    attend_each = jax.vmap(partial(_attend_queries, spec, key_block, cache, layer, bias))
    # At position -1, a slot that does not decode would loop over the whole chunk before 0, and all others with it.
    positions = (cache.kv_lengths[seqs, None] - 1).clip(0)
    parts = attend_each(q.at[tokens, None].get(mode="clip"), positions, seqs)
    return jax.tree.map(lambda result, part: result.at[tokens].set(part[:, 0], mode="drop"), results, parts)


def _attend_queries(
    spec: CallSpec,
    key_block: int,
    cache: KVCache,
    layer: Array,
    bias: Array | None,
    q: Float[Array, "queries heads dim"],
    positions: Int[Array, "queries"],
    seq: Array,
) -> Results:
    scoring, page_size, length = spec.scoring, cache.pool.shape[2], cache.kv_lengths[seq]
    pages = max(key_block // page_size, 1)
    size = pages * page_size
    if not scoring.causal:
        positions = jnp.full_like(positions, length - 1)
    first_key = scoring.first_key(positions[0])
    last_key = jnp.minimum(positions[-1], length - 1)
    grouped = q.reshape(len(q), spec.kv_heads, -1, spec.head_size).swapaxes(0, 1)

    def add_keys(block: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        row_max, total, output = state
        keys = block * size + jnp.arange(size)
        rows = read(cache, layer, cache.page_table.at[seq, block * pages + jnp.arange(pages)].get(mode="clip"), q.dtype)
        # Past the sequence's end and before its window a page holds anything, and a weight of 0 would not cancel a NaN.
        rows = jnp.where(((first_key <= keys) & (keys < length))[:, None, None], rows, 0)
        rows = rows.reshape(size, spec.kv_heads, -1, spec.head_size).transpose(2, 1, 0, 3)
        k, v = rows[0], rows[-1]
        distance = positions[:, None] - keys
        scores = scoring(contract("hqgd,hkd->hqgk", grouped, k, spec.precision))
        if bias is not None:
            by_head = bias[:, distance.clip(0, bias.shape[1] - 1)]
            scores += by_head.reshape(spec.kv_heads, -1, *distance.shape).swapaxes(1, 2)
        seen = (distance >= 0) & (keys >= scoring.first_key(positions)[:, None])
        scores = jnp.where(seen[:, None], scores, MASKED)
        new_max = jnp.maximum(row_max, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_max), jnp.exp(row_max - new_max)
        output = output * decay + contract("hqgk,hkd->hqgd", weights.astype(q.dtype), v, spec.precision)
        return new_max, total * decay + weights.sum(-1, keepdims=True), output

    column = jnp.zeros((*grouped.shape[:-1], 1), jnp.float32)
    start = column + MASKED, column, jnp.zeros(grouped.shape, jnp.float32)
    row_max, total, output = jax.lax.fori_loop(first_key // size, last_key // size + 1, add_keys, start)
    lse = row_max + jnp.log(total)
    return (output / total).swapaxes(0, 1).reshape(q.shape), lse.swapaxes(0, 1).reshape(q.shape[:-1])
