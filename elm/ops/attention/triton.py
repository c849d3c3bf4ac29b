"""Paged attention on Triton, for the calls and the versions of JAX that the Mosaic GPU kernel does not take."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array

from elm.ops.attention.kv_cache import KVCache, NewRows, write
from elm.ops.attention.query_blocks import QueryBlocks
from elm.ops.attention.spec import MASKED, Attended, CallSpec
from elm.ops.common import Ref, StepHeads

KEY_BLOCK = 64


def attend(
    spec: CallSpec,
    q: StepHeads,
    new: NewRows,
    cache: KVCache,
    layer: Array,
    bias: Array | None,
    interpret: bool = False,
) -> tuple[Attended, KVCache]:
    cache, q = write(cache, layer, new, spec.dtype), q.astype(spec.dtype)
    pages, size = cache.pool.shape[1], spec.head_size
    # Triton wants powers of two, of 16 at least.
    rows = max(16 if len(q) <= len(cache.kv_lengths) else 64, pl.next_power_of_2(spec.heads // spec.kv_heads))
    width = max(16, pl.next_power_of_2(size))
    blocks = QueryBlocks(spec, cache, len(q), rows)
    queries = jnp.pad(blocks.gather(q), [(0, 0)] * 3 + [(0, width - size)])
    tables = [
        queries,
        jnp.int32(layer)[None],
        blocks.tasks,
        *blocks.spans,
        cache.page_table,
        cache.pool.reshape(-1, size),
    ]
    tables += [] if cache.scales is None else [cache.scales.reshape(-1)]
    tables += [] if bias is None else [bias.astype(jnp.float32)]
    shape = len(blocks.tasks), *queries.shape[1:]
    output, lse = pl.pallas_call(
        partial(_paged_kernel, spec=spec, pages=pages),
        [jax.ShapeDtypeStruct(shape, q.dtype), jax.ShapeDtypeStruct(shape[:-1], jnp.float32)],
        grid=shape[:2],
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
        interpret=interpret,
        name="paged_attention",
    )(*tables)
    return blocks.by_token(output[..., :size], lse), cache


def _paged_kernel(*refs: Ref, spec: CallSpec, pages: int) -> None:
    queries, layer, tasks, first_keys, ends, table, pool, *optional, out, lse = refs
    scales = optional[0] if spec.kv_format else None
    bias = optional[-1] if spec.biased else None
    assert spec.page_size is not None
    scoring, page_size, group = spec.scoring, spec.page_size, spec.heads // spec.kv_heads
    task, head = pl.program_id(0), pl.program_id(1)
    block, seq, first_key, stop = (tasks[task, column] for column in range(4))
    q, positions, row_first_key = queries[block, head], ends[block, :] - 1, first_keys[block, :]
    # Indices are clamped, not masked: the padding of `q` is zero, and surplus keys and columns are dropped.
    columns = jnp.minimum(jnp.arange(q.shape[1]), pool.shape[1] - 1)
    product = partial(jnp.dot, precision=spec.precision, preferred_element_type=jnp.float32)

    def load(rows: Array) -> Array:
        values = pool[rows[:, None], columns[None, :]]
        return (values if scales is None else values.astype(jnp.float32) * scales[rows][:, None]).astype(q.dtype)

    def add_keys(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, output = state
        keys = index * KEY_BLOCK + jnp.arange(KEY_BLOCK)
        known = jnp.minimum(jnp.maximum(keys, first_key), stop - 1)
        page = layer[0] * pages + table[seq, jax.lax.div(known, page_size)]
        rows = (page * page_size + jax.lax.rem(known, page_size)) * 2 * spec.kv_heads + 2 * head
        distance = positions[:, None] - keys[None, :]
        scores = scoring(product(q, load(rows).T))
        if bias is not None:
            heads = head * group + jax.lax.rem(jnp.arange(q.shape[0]), group)
            scores += bias[heads[:, None], jnp.minimum(jnp.maximum(distance, 0), bias.shape[1] - 1)]
        scores = jnp.where((distance >= 0) & (keys[None, :] >= row_first_key[:, None]), scores, MASKED)
        new_peak = jnp.maximum(peak, scores.max(-1))
        weights, decay = jnp.exp(scores - new_peak[:, None]), jnp.exp(peak - new_peak)
        output = output * decay[:, None] + product(weights.astype(q.dtype), load(rows + 1))
        return new_peak, total * decay + weights.sum(-1), output

    column = jnp.zeros(q.shape[0], jnp.float32)
    first, last = jax.lax.div(first_key, KEY_BLOCK), pl.cdiv(stop, KEY_BLOCK)
    peak, total, output = jax.lax.fori_loop(
        first, last, add_keys, (column + MASKED, column, jnp.zeros(q.shape, jnp.float32))
    )
    total = jnp.maximum(total, 1.0)
    out[task, head] = (output / total[:, None]).astype(out.dtype)
    lse[task, head] = peak + jnp.log(total)
