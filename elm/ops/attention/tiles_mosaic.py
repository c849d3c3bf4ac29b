"""Tiles on Mosaic GPU, for Hopper. A program is one warpgroup, which multiplies tiles in shared memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from elm.ops.attention.tiles import Blocking, Ref, Tile

# A warpgroup's product has 64 rows, and 64 columns of 16 bits fill the widest swizzle.
ROWS = COLUMNS = 64
_SHARED_BYTES = 220 * 1024


@dataclass(frozen=True)
class MosaicTiles:
    interpret: Any = None

    def padded_width(self, width: int) -> int:
        return width + -width % COLUMNS

    def blocking(self, kept_width: int, visited_width: int, dtype: np.dtype) -> Blocking:
        room = _SHARED_BYTES // dtype.itemsize - ROWS * kept_width
        block = 64 if room >= 64 * visited_width else 32
        return Blocking(ROWS, block, min(2, room // (block * visited_width)))

    def launch(self, body: Callable[..., None], grid: tuple[int, ...], outputs: Any, blocking: Blocking) -> Any:
        names = tuple(f"grid_{axis}" for axis in range(len(grid)))

        def attention(*refs: Ref) -> None:
            body([jax.lax.axis_index(name) for name in names], *refs)

        options = plgpu.CompilerParams(approx_math=True)
        return plgpu.kernel(
            attention, out_type=outputs, grid=grid, grid_names=names, compiler_params=options, interpret=self.interpret
        )

    def sweep(
        self,
        kept: Sequence[Ref],
        visited: Callable[[Array], Sequence[Sequence[Ref]]],
        steps: Array,
        step: Callable[[Array, Sequence[Tile], Sequence[Tile], Any], Any],
        carry: Any,
        blocking: Blocking,
    ) -> Any:
        stages, first_tiles = blocking.stages, visited(jnp.int32(0))

        def run(kept_tiles: list[Ref], buffers: list[Ref], kept_arrived: Ref, arrived: Ref) -> Any:
            def fetch(index: Array) -> None:
                @pl.when(index < steps)
                def _() -> None:
                    slot = jax.lax.rem(index, stages)
                    for pieces, buffer in zip(visited(index), buffers, strict=True):
                        for at, piece in enumerate(pieces):
                            rows = pl.ds(at * piece.shape[0], piece.shape[0])
                            plgpu.copy_gmem_to_smem(piece, buffer.at[slot, rows], arrived.at[slot])

            def visit(index: Array, carry: Any) -> Any:
                slot = jax.lax.rem(index, stages)
                plgpu.barrier_wait(arrived.at[slot])
                carry = step(index, kept_tiles, [buffer.at[slot] for buffer in buffers], carry)
                fetch(index + stages)
                return carry

            for ref, tile in zip(kept, kept_tiles, strict=True):
                plgpu.copy_gmem_to_smem(ref, tile, kept_arrived)
            for index in range(stages):
                fetch(jnp.int32(index))
            plgpu.barrier_wait(kept_arrived)
            return jax.lax.fori_loop(0, steps, visit, carry)

        return pl.run_scoped(
            run,
            [_shared(ref.shape, ref.dtype) for ref in kept],
            [_shared((stages, blocking.block, piece.shape[1]), piece.dtype) for piece, *_ in first_tiles],
            plgpu.Barrier(num_arrivals=len(kept)),
            plgpu.Barrier(num_arrivals=sum(map(len, first_tiles)), num_barriers=stages),
        )

    def scores(self, kept: Tile, visited: Tile) -> Array:
        def multiply(total: Ref) -> Array:
            plgpu.wgmma(total, kept, visited.transpose((1, 0)))
            return total[...]

        return pl.run_scoped(multiply, plgpu.ACC((kept.shape[0], visited.shape[0]), jnp.float32))

    def accumulate(self, total: Array, weights: Array, visited: Tile, columns: slice) -> Array:
        def multiply(total: Ref) -> None:
            plgpu.wgmma(total, weights.astype(visited.dtype), visited.at[:, columns])

        return pl.run_state(multiply)(plgpu.ACC.init(total))

    def vector(self, ref: Ref, axis: int) -> Array:
        return plgpu.load(ref, layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)

    def store(self, ref: Ref, value: Array) -> None:
        def through(buffer: Ref) -> None:
            buffer[...] = value.astype(ref.dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(buffer, ref)
            plgpu.wait_smem_to_gmem(0)

        pl.run_scoped(through, (_shared if value.ndim == 2 else plgpu.SMEM)(ref.shape, ref.dtype))

    def full(self, shape: tuple[int, ...], value: float) -> Array:
        layout = plgpu.Layout.WGMMA if len(shape) == 2 else plgpu.Layout.WGMMA.reduce(1)
        return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)

    def iota(self, shape: tuple[int, ...], axis: int) -> Array:
        return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)


def _shared(shape: tuple[int, ...], dtype: np.dtype) -> Any:
    return plgpu.SMEM(shape, dtype, transforms=(plgpu.TilingTransform((8, COLUMNS)), plgpu.SwizzleTransform(128)))
