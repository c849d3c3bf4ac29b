"""Attention on Mosaic GPU: its `Tiles` for flash attention, and a paged kernel. A program is one warpgroup."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from elm.ops.attention import flash
from elm.ops.attention.flash import Blocking, OnChip, Softmax, SweepStep, Visited
from elm.ops.attention.kv_cache import KVCache, NewRows, QueryBlocks, write
from elm.ops.attention.spec import Attended, CallSpec
from elm.ops.common import Ref, StepHeads, T
from elm.parallel.hardware import shared_bytes

# This file needs jax 0.12, but types are checked with 0.10 too.
# mypy: disable-error-code="attr-defined, call-arg"


# A warpgroup's product has 64 rows, and 64 columns of 16 bits fill the widest swizzle.
ROWS = COLUMNS = 64


@dataclass(frozen=True)
class MosaicTiles:
    capability: float
    """Hopper multiplies with wgmma, and other cards with mma. From Hopper on the TMA copies, and before it cp.async."""
    interpret: Any = None

    def padded_width(self, width: int) -> int:
        return width + -width % COLUMNS

    def blocking(self, kept_width: int, visited_width: int, dtype: np.dtype) -> Blocking:
        room = shared_bytes(self.capability) // dtype.itemsize - ROWS * (kept_width + (0 if self._wgmma else COLUMNS))
        for block, stages in ((64, 2), (32, 2), (32, 1)):
            if stages * block * visited_width <= room:
                return Blocking(ROWS, block, stages)
        return Blocking(ROWS, 16, 1)

    def launch(self, body: Callable[..., None], grid: tuple[int, ...], outputs: Any, blocking: Blocking) -> Any:
        names = tuple(f"grid_{axis}" for axis in range(len(grid)))

        def attention(*refs: Ref) -> None:
            body([jax.lax.axis_index(name) for name in names], *refs)

        options = plgpu.CompilerParams(approx_math=True)
        return plgpu.kernel(
            attention, out_type=outputs, grid=grid, grid_names=names, compiler_params=options, interpret=self.interpret
        )

    def sweep(
        self, kept: Sequence[Ref], visited: Visited, steps: Array, step: SweepStep[T], carry: T, blocking: Blocking
    ) -> T:
        stages, first_tiles = blocking.stages, visited(jnp.int32(0))
        copies = sum(map(len, first_tiles))

        def run(kept_tiles: list[Ref], buffers: list[Ref], kept_arrived: Ref = None, arrived: Ref = None) -> Any:
            def fetch(index: Array) -> None:
                @pl.when(index < steps)
                def _() -> None:
                    slot = jax.lax.rem(index, stages)
                    for pieces, buffer in zip(visited(index), buffers, strict=True):
                        for number, piece in enumerate(pieces):
                            rows = pl.ds(number * piece.shape[0], piece.shape[0])
                            _copy(piece, buffer.at[slot, rows], None if arrived is None else arrived.at[slot])

            def visit(index: Array, carry: T) -> T:
                slot = jax.lax.rem(index, stages)
                if arrived is None:
                    pl.when(index + stages <= steps)(lambda: plgpu.wait_gmem_to_smem(copies * (stages - 1)))
                    pl.when(index + stages > steps)(lambda: plgpu.wait_gmem_to_smem(0))
                else:
                    plgpu.barrier_wait(arrived.at[slot])
                carry = step(index, kept_tiles, [buffer.at[slot] for buffer in buffers], carry)
                if arrived is not None and not self._wgmma:
                    # The TMA must not overwrite what the threads are still reading.
                    plgpu.commit_smem()
                fetch(index + stages)
                return carry

            for ref, tile in zip(kept, kept_tiles, strict=True):
                _copy(ref, tile, kept_arrived)
            if kept_arrived is None:
                plgpu.wait_gmem_to_smem(0)
            for index in range(stages):
                fetch(jnp.int32(index))
            if kept_arrived is not None:
                plgpu.barrier_wait(kept_arrived)
            return jax.lax.fori_loop(0, steps, visit, carry)

        # wgmma sums over whole swizzles.
        swizzled = min(blocking.block, COLUMNS) if self._wgmma else COLUMNS
        barriers = plgpu.Barrier(num_arrivals=len(kept)), plgpu.Barrier(num_arrivals=copies, num_barriers=stages)
        return pl.run_scoped(
            run,
            [_shared(ref.shape, ref.dtype, swizzled) for ref in kept],
            [_shared((stages, blocking.block, piece.shape[1]), piece.dtype, swizzled) for piece, *_ in first_tiles],
            *(barriers if self.capability >= 9 else ()),
        )

    def scores(self, kept: OnChip, visited: OnChip) -> Array:
        shape = kept.shape[0], visited.shape[0]

        def multiply(total: Ref) -> Array:
            plgpu.wgmma(total, kept, visited.transpose((1, 0)))
            return total[...]

        if self._wgmma:
            return pl.run_scoped(multiply, plgpu.ACC(shape, jnp.float32))
        total = self.full(shape, 0)
        for start in range(0, kept.shape[1], COLUMNS):
            columns = pl.ds(start, COLUMNS)
            total = _mma(total, kept.at[:, columns], visited.at[:, columns].transpose((1, 0)))
        return total

    def accumulate(self, total: Array, weights: Array, visited: OnChip, columns: slice) -> Array:
        weights, values = weights.astype(visited.dtype), visited.at[:, columns]
        if self._wgmma:
            return pl.run_state(lambda total: plgpu.wgmma(total, weights, values))(plgpu.ACC.init(total))

        # Mosaic cannot turn a product into an operand of mma within registers.
        def through(buffer: Ref) -> Array:
            buffer[...] = weights
            return _mma(total, buffer, values)

        return pl.run_scoped(through, _shared(weights.shape, weights.dtype, weights.shape[1]))

    def vector(self, ref: Ref, axis: int) -> Array:
        return plgpu.load(ref, layout=self._layout.reduce(1 - axis), optimized=False)

    def store(self, ref: Ref, value: Array) -> None:
        def through(buffer: Ref) -> None:
            buffer[...] = value.astype(ref.dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(buffer, ref)
            plgpu.wait_smem_to_gmem(0)

        if self.capability < 9:
            plgpu.store(ref, value.astype(ref.dtype), optimized=False)
        else:
            pl.run_scoped(through, (_shared if value.ndim == 2 else plgpu.SMEM)(ref.shape, ref.dtype))

    def keep_rows(self, tile: OnChip, columns: slice, first: Array, end: Array) -> None:
        """Set the other rows to zero, in these columns."""
        # With fewer rows than a product has, the warps share out the columns.
        layout = (
            self._layout if tile.shape[0] == ROWS else plgpu.Layout.MMA_ACC(tile.dtype, m_warps=tile.shape[0] // 16)
        )
        for start in range(columns.start, columns.stop, COLUMNS):
            part = tile.at[:, pl.ds(start, COLUMNS)]
            rows = plgpu.broadcasted_iota(jnp.int32, part.shape, 0, layout=layout)
            part[...] = jnp.where((first <= rows) & (rows < end), plgpu.load(part, layout=layout), 0)
        if self.capability >= 9:
            plgpu.commit_smem()

    def full(self, shape: tuple[int, ...], value: float) -> Array:
        layout = self._layout if len(shape) == 2 else self._layout.reduce(1)
        return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)

    def iota(self, shape: tuple[int, ...], axis: int) -> Array:
        return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=self._layout)

    @property
    def _wgmma(self) -> bool:
        return 9 <= self.capability < 10

    @property
    def _layout(self) -> Any:
        return plgpu.Layout.WGMMA if self._wgmma else plgpu.Layout.MMA_ACC(jnp.bfloat16)


def _shared(shape: tuple[int, ...], dtype: np.dtype, columns: int = COLUMNS) -> Any:
    return plgpu.SMEM(
        shape, dtype, transforms=(plgpu.TilingTransform((8, columns)), plgpu.SwizzleTransform(2 * columns))
    )


def _copy(source: Ref, tile: Ref, barrier: Ref | None) -> None:
    if barrier is None:
        plgpu.copy_gmem_to_smem(source, tile, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)
    else:
        plgpu.copy_gmem_to_smem(source, tile, barrier)


def _mma(total: Array, left: Ref, right: Ref) -> Array:
    a = plgpu.load(left, layout=plgpu.Layout.MMA_LHS(left.dtype))
    b = plgpu.load(right, layout=plgpu.Layout.MMA_RHS(right.dtype))
    return plgpu.mma(total, a, b)


def attend_paged(
    tiles: MosaicTiles, spec: CallSpec, q: StepHeads, new: NewRows, cache: KVCache, layer: Array, bias: None
) -> tuple[Attended, KVCache]:
    cache, size = write(cache, layer, new, spec.dtype), spec.head_size
    # A group with more heads than a program has rows takes several programs.
    parts = -(-spec.heads // spec.kv_heads // ROWS)
    blocks = QueryBlocks(spec, cache, len(q), parts * ROWS)
    queries = blocks.gather(q.astype(spec.dtype))
    blocking = tiles.blocking(size, size if spec.latent else 2 * size, spec.dtype)
    facts = jnp.broadcast_arrays(blocks.seq, blocks.spans[0][:, 0], blocks.stop, layer * cache.pool.shape[1])
    tables = (x.astype(jnp.int32) for x in (jnp.stack(facts, axis=-1), *blocks.spans, cache.page_table))
    shapes = [jax.ShapeDtypeStruct(queries.shape, spec.dtype), jax.ShapeDtypeStruct(queries.shape[:-1], jnp.float32)]
    call = tiles.launch(
        partial(_paged_kernel, tiles, spec, blocking), (len(queries), spec.kv_heads, parts), shapes, blocking
    )
    # Treat all layers as one pool, since slicing one out would copy it.
    pool = cache.pool.reshape(-1, spec.page_size, cache.pool.shape[3] * size)
    return blocks.by_token(*call(queries, pool, *tables)), cache


def _paged_kernel(tiles: MosaicTiles, spec: CallSpec, blocking: Blocking, place: list[Array], *refs: Ref) -> None:
    q, pool, facts, first, end, table, output_ref, lse_ref = refs
    (block, head, part), size, page_size = place, spec.head_size, pool.shape[1]
    q_tile = block, head, pl.ds(part * ROWS, ROWS)
    seq, first_key, stop, first_page = (facts[block, column] for column in range(4))
    spans: Any = [tiles.vector(ref.at[block, q_tile[2]], 0) for ref in (first, end)]
    first_block = jax.lax.div(first_key, blocking.block)
    steps = pl.cdiv(stop, blocking.block) - first_block
    piece = min(page_size, blocking.block)

    def visited(index: Array) -> list[list[Ref]]:
        places = []
        for start in range(0, blocking.block, piece):
            key = (first_block + index) * blocking.block + start
            # The table has no page for a key outside the span, so the nearest one takes its place.
            known = jnp.maximum(jnp.minimum(key, stop - 1), first_key)
            page = first_page + table[seq, jax.lax.div(known, page_size)]
            places.append((page, pl.ds(jax.lax.rem(key, page_size), piece)))
        rows = [0] if spec.latent else [2 * head, 2 * head + 1]
        return [[pool.at[*place, pl.ds(row * size, size)] for place in places] for row in rows]

    def step(columns: slice, index: Array, kept: Any, tile: Any, sums: Softmax) -> Softmax:
        key = (first_block + index) * blocking.block
        scores = flash.in_base_2(spec.scoring, tiles.scores(kept[0], tile[0]))

        # Outside the span a page holds anything, and a weight of 0 would not cancel a NaN.
        @pl.when((key < first_key) | (stop < key + blocking.block))
        def _() -> None:
            tiles.keep_rows(tile[-1], columns, first_key - key, stop - key)

        return flash.add_keys(tiles, flash.masked(tiles, scores, key, spans), tile[-1], columns, sums)

    for columns in flash.column_passes(size):
        start = flash.start_softmax(tiles, ROWS, columns)
        sums = tiles.sweep([q.at[q_tile]], visited, steps, partial(step, columns), start, blocking)
        output, lse = flash.finish_softmax(sums)
        tiles.store(output_ref.at[*q_tile, columns], output)
    tiles.store(lse_ref.at[q_tile], lse)
