"""Attention on Triton, where Mosaic GPU is not available: its `Tiles` for flash attention, and a paged kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array

from elm.ops.attention.flash import Blocking, OnChip, SweepStep, Visited
from elm.ops.attention.kv_cache import KVCache, NewRows, QueryBlocks, write
from elm.ops.attention.spec import MASKED, Attended, CallSpec
from elm.ops.common import Ref, StepHeads, T

# Cards for desktops give a program 99 kB.
_SHARED_BYTES = 96 * 1024
KEY_BLOCK = 64


@dataclass(frozen=True)
class TritonTiles:
    precision: str
    interpret: bool = False

    def padded_width(self, width: int) -> int:
        return max(16, pl.next_power_of_2(width))

    def blocking(self, kept_width: int, visited_width: int, dtype: np.dtype) -> Blocking:
        for rows, block, stages in ((64, 64, 2), (64, 32, 2), (32, 32, 2), (32, 16, 2)):
            if (rows * kept_width + stages * block * visited_width) * dtype.itemsize < _SHARED_BYTES:
                return Blocking(rows, block, stages)
        return Blocking(16, 16, 1)

    def launch(self, body: Callable[..., None], grid: tuple[int, ...], outputs: Any, blocking: Blocking) -> Any:
        def attention(*refs: Ref) -> None:
            body([pl.program_id(axis) for axis in range(len(grid))], *refs)

        options = triton.CompilerParams(num_warps=4, num_stages=blocking.stages)
        return pl.pallas_call(attention, outputs, grid=grid, compiler_params=options, interpret=self.interpret)

    def sweep(
        self, kept: Sequence[Ref], visited: Visited, steps: Array, step: SweepStep[T], carry: T, blocking: Blocking
    ) -> T:
        kept_tiles = [ref[...] for ref in kept]

        def visit(index: Array, carry: T) -> T:
            return step(index, kept_tiles, [ref[...] for (ref,) in visited(index)], carry)

        return jax.lax.fori_loop(0, steps, visit, carry)

    def scores(self, kept: OnChip, visited: OnChip) -> Array:
        return self._product(kept, visited.T)

    def accumulate(self, total: Array, weights: Array, visited: OnChip, columns: slice) -> Array:
        # Triton can slice neither a loaded tile nor a slice, but it can split a tile into equal parts.
        if (width := total.shape[1]) < visited.shape[1]:
            visited = jnp.split(visited, visited.shape[1] // width, axis=1)[columns.start // width]
        return total + self._product(weights.astype(visited.dtype), visited)

    def vector(self, ref: Ref, axis: int) -> Array:
        return ref[...]

    def store(self, ref: Ref, value: Array) -> None:
        ref[...] = value.astype(ref.dtype)

    def full(self, shape: tuple[int, ...], value: float) -> Array:
        return jnp.full(shape, value, jnp.float32)

    def iota(self, shape: tuple[int, ...], axis: int) -> Array:
        return jax.lax.broadcasted_iota(jnp.int32, shape, axis)

    def _product(self, a: Array, b: Array) -> Array:
        return jnp.dot(a, b, precision=self.precision, preferred_element_type=jnp.float32)


def attend_paged(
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
    facts = jnp.stack(jnp.broadcast_arrays(blocks.seq, blocks.position, blocks.stop, layer * pages), axis=-1)
    tables = [facts.astype(jnp.int32), blocks.spans[0], cache.page_table, cache.pool.reshape(-1, size)]
    tables += [] if cache.scales is None else [cache.scales.reshape(-1)]
    tables += [] if bias is None else [bias.astype(jnp.float32)]
    lse_spec = pl.BlockSpec((None, None, rows), lambda block, head: (block, head, 0))
    block_spec = pl.BlockSpec((None, None, rows, width), lambda block, head: (block, head, 0, 0))
    output, lse = pl.pallas_call(
        partial(_paged_kernel, spec=spec),
        [jax.ShapeDtypeStruct(queries.shape, q.dtype), jax.ShapeDtypeStruct(queries.shape[:-1], jnp.float32)],
        grid=queries.shape[:2],
        in_specs=[block_spec, *[pl.no_block_spec] * len(tables)],
        out_specs=[block_spec, lse_spec],
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
        interpret=interpret,
        name="paged_attention",
    )(queries, *tables)
    return blocks.by_token(output[..., :size], lse), cache


def _paged_kernel(*refs: Ref, spec: CallSpec) -> None:
    q_ref, facts, first_keys, table, pool, *optional, out, lse = refs
    scales = optional[0] if spec.kv_format else None
    bias = optional[-1] if spec.biased else None
    assert spec.page_size is not None
    scoring, page_size, group = spec.scoring, spec.page_size, spec.heads // spec.kv_heads
    block, head = pl.program_id(0), pl.program_id(1)
    seq, position, stop, first_page = (facts[block, column] for column in range(4))
    q = q_ref[...]
    positions = position + jax.lax.div(jnp.arange(q.shape[0]), group) * int(scoring.causal)
    first_key, row_first_key = first_keys[block, 0], first_keys[block, :]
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
        pages = first_page + table[seq, jax.lax.div(known, page_size)]
        rows = (pages * page_size + jax.lax.rem(known, page_size)) * 2 * spec.kv_heads + 2 * head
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
    out[...] = (output / total[:, None]).astype(out.dtype)
    lse[...] = peak + jnp.log(total)
