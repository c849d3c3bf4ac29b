"""Paged attention as a Pallas kernel for GPUs. A program takes a block of one sequence's queries and one KV head."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float

from elm.ops.kv_cache import KVCache, locate_tokens
from elm.ops.scoring import MASKED, Scoring

KEY_BLOCK = 64


def paged_gpu(
    q: Float[Array, "tokens heads dim"],
    cache: KVCache,
    layer: Array,
    window: Array,
    scoring: Scoring,
    precision: str,
    interpret: bool = False,
) -> Float[Array, "tokens heads dim"]:
    (count, heads, size), (_, pages, page_size, slots, _) = q.shape, cache.pool.shape
    seqs, kv_heads, group = len(cache.kv_lengths), slots // 2, heads // (slots // 2)
    # A block's rows are its tokens times the heads of one group. Triton wants powers of two, of 16 at least.
    rows, width = max(16 if count <= seqs else 64, pl.next_power_of_2(group)), max(16, pl.next_power_of_2(size))
    span = rows // group
    blocks = min(count, count // span + seqs)

    per_seq = -(-jnp.diff(cache.query_starts) // span)
    first_block = per_seq.cumsum() - per_seq
    seq = (jnp.arange(blocks)[:, None] >= first_block[1:]).sum(-1)
    start, end = cache.query_starts[seq] + (jnp.arange(blocks) - first_block[seq]) * span, cache.query_starts[seq + 1]
    position = cache.kv_lengths[seq] - end + start
    stop = jnp.where(start < end, jnp.minimum(position + span, cache.kv_lengths[seq]), 0)
    facts = jnp.stack(jnp.broadcast_arrays(seq, position, stop, layer * pages, window), axis=-1).astype(jnp.int32)

    queries = q[(start[:, None] + jnp.arange(span)).clip(max=count - 1)].reshape(blocks, span, kv_heads, group, size)
    queries = queries.swapaxes(1, 2).reshape(blocks, kv_heads, span * group, size)
    queries = jnp.pad(queries, ((0, 0), (0, 0), (0, rows - span * group), (0, width - size)))
    tables = [facts, cache.page_table, cache.pool.reshape(-1, size)]
    tables += [] if cache.scales is None else [cache.scales.reshape(-1)]
    own = pl.BlockSpec((None, None, rows, width), lambda block, head: (block, head, 0, 0))
    mixed = pl.pallas_call(
        partial(_kernel, page_size=page_size, slots=slots, group=group, scoring=scoring, precision=precision),
        jax.ShapeDtypeStruct(queries.shape, q.dtype),
        grid=(blocks, kv_heads),
        in_specs=[own, *[pl.no_block_spec] * len(tables)],
        out_specs=own,
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
        interpret=interpret,
        name="paged_attention",
    )(queries, *tables)

    mixed = mixed[:, :, : span * group, :size].reshape(blocks, kv_heads, span, group, size)
    owner, positions = locate_tokens(cache, count)
    offset = jnp.arange(count) - cache.query_starts[owner]
    mixed = mixed[first_block[owner] + offset // span, :, offset % span].reshape(q.shape)
    return jnp.where((positions >= 0)[:, None, None], mixed, 0)


def _kernel(*refs: Any, page_size: int, slots: int, group: int, scoring: Scoring, precision: str) -> None:
    q_ref, facts, table, pool, *scales, out = refs
    block, head = pl.program_id(0), pl.program_id(1)
    seq, position, stop, first_page, window = (facts[block, column] for column in range(5))
    q = q_ref[...]
    positions = position + jax.lax.div(jnp.arange(q.shape[0]), group)
    # Indices are clamped, not masked: the padding of `q` is zero, and surplus keys and columns are dropped.
    columns = jnp.minimum(jnp.arange(q.shape[1]), pool.shape[1] - 1)
    product = partial(jnp.dot, precision=precision, preferred_element_type=jnp.float32)

    def load(rows: Array) -> Array:
        values = pool[rows[:, None], columns[None, :]]
        return (values.astype(jnp.float32) * scales[0][rows][:, None] if scales else values).astype(q.dtype)

    def add_keys(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, mixed = state
        keys = index * KEY_BLOCK + jnp.arange(KEY_BLOCK)
        known = jnp.minimum(keys, stop - 1)
        pages = first_page + table[seq, jax.lax.div(known, page_size)]
        rows = (pages * page_size + jax.lax.rem(known, page_size)) * slots + 2 * head
        distance = positions[:, None] - keys[None, :]
        scores = jnp.where((distance >= 0) & (distance < window), scoring(product(q, load(rows).T)), MASKED)
        new_peak = jnp.maximum(peak, scores.max(-1))
        weights, decay = jnp.exp(scores - new_peak[:, None]), jnp.exp(peak - new_peak)
        mixed = mixed * decay[:, None] + product(weights.astype(q.dtype), load(rows + 1))
        return new_peak, total * decay + weights.sum(-1), mixed

    column = jnp.zeros(q.shape[0], jnp.float32)
    first, last = jax.lax.div(jnp.maximum(position + 1 - window, 0), KEY_BLOCK), pl.cdiv(stop, KEY_BLOCK)
    _, total, mixed = jax.lax.fori_loop(
        first, last, add_keys, (column + MASKED, column, jnp.zeros(q.shape, jnp.float32))
    )
    out[...] = (mixed / jnp.maximum(total, 1.0)[:, None]).astype(out.dtype)
