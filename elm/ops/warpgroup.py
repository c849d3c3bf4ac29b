"""What elm's Mosaic GPU kernels share: copies, products and stores, in the form that each kind of card has."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from elm.ops.common import Ref, T
from elm.parallel.hardware import compute_capability

# This file needs jax 0.11, but types are checked with 0.10 too.
# mypy: disable-error-code="attr-defined, call-arg"

# A warpgroup's product has 64 rows, and 64 columns of 16 bits fill the widest swizzle.
ROWS = COLUMNS = 64

Visited = Callable[[Array], Sequence[Sequence[Ref]]]
"""Maps the number of a step to the tiles to load. Each tile is a stack of pieces."""
Step = Callable[[Array, Sequence[Ref], Any, T], T]
"""Takes the number of the step, the kept and the visited tiles, the values that were loaded for it, and the carry."""


@dataclass(frozen=True)
class Warpgroup:
    """A program is one warpgroup."""

    capability: float
    """Hopper multiplies with wgmma, and other cards with mma. From Hopper on the TMA copies, and before it cp.async."""
    interpret: Any = None

    @classmethod
    def of_card(cls) -> "Warpgroup":
        return cls(compute_capability())

    @property
    def has_wgmma(self) -> bool:
        return 9 <= self.capability < 10

    @property
    def layout(self) -> Any:
        return plgpu.Layout.WGMMA if self.has_wgmma else plgpu.Layout.MMA_ACC(jnp.bfloat16)

    def launch(self, name: str, body: Callable[..., None], grid: tuple[int, ...], outputs: Any) -> Any:
        """Return a function of arrays, which calls `body` with the place in the grid, the inputs and the outputs."""

        def kernel(*refs: Ref) -> None:
            # CUDA limits a grid's other axes to 65,535.
            rest = jax.lax.axis_index("program")
            place: list[Array] = []
            for size in reversed(grid):
                place.insert(0, jax.lax.rem(rest, size))
                rest = jax.lax.div(rest, size)
            body(place, *refs)

        return plgpu.kernel(
            kernel,
            out_type=outputs,
            grid=(int(np.prod(grid)),),
            grid_names=("program",),
            kernel_name=name,
            compiler_params=plgpu.CompilerParams(approx_math=True),
            interpret=self.interpret,
        )

    def sweep(
        self,
        steps: Array,
        step: Step[T],
        carry: T,
        visited: Visited,
        stages: int,
        kept: Sequence[Ref] = (),
        load: Callable[[Array], Any] = lambda _: None,
    ) -> T:
        """Fold `step` over the `visited` tiles. `stages` of them are in shared memory, so copies overlap products.

        `load` reads what a step needs in registers, and is called a step ahead.
        """
        first_tiles = visited(jnp.int32(0))
        copies = sum(map(len, first_tiles))

        def run(kept_tiles: list[Ref], buffers: list[Ref], arrived: Ref = None, kept_arrived: Ref = None) -> Any:
            def fetch(index: Array) -> None:
                @pl.when(index < steps)
                def _() -> None:
                    slot = jax.lax.rem(index, stages)
                    for pieces, buffer in zip(visited(index), buffers, strict=True):
                        for number, piece in enumerate(pieces):
                            rows = pl.ds(number * piece.shape[0], piece.shape[0])
                            _copy(piece, buffer.at[slot, rows], None if arrived is None else arrived.at[slot])

            def visit(index: Array, state: tuple[T, Any]) -> tuple[T, Any]:
                # After the wait, the assembler would move these loads to the end of the step.
                following, slot = load(jnp.minimum(index + 1, steps - 1)), jax.lax.rem(index, stages)
                if arrived is None:
                    pl.when(index + stages <= steps)(lambda: plgpu.wait_gmem_to_smem(copies * (stages - 1)))
                    pl.when(index + stages > steps)(lambda: plgpu.wait_gmem_to_smem(0))
                else:
                    plgpu.barrier_wait(arrived.at[slot])
                carry = step(index, [*kept_tiles, *(buffer.at[slot] for buffer in buffers)], state[1], state[0])
                if not self.has_wgmma:
                    # The TMA must not overwrite what the threads are still reading.
                    self.commit()
                fetch(index + stages)
                return carry, following

            for ref, tile in zip(kept, kept_tiles, strict=True):
                _copy(ref, tile, kept_arrived)
            if kept and kept_arrived is None:
                plgpu.wait_gmem_to_smem(0)
            for index in range(stages):
                fetch(jnp.int32(index))
            if kept_arrived is not None:
                plgpu.barrier_wait(kept_arrived)
            return jax.lax.fori_loop(0, steps, visit, (carry, load(jnp.int32(0))))[0]

        barriers = [plgpu.Barrier(num_arrivals=copies, num_barriers=stages)]
        barriers += [plgpu.Barrier(num_arrivals=len(kept))] if kept else []
        return pl.run_scoped(
            run,
            [shared(ref.shape, ref.dtype) for ref in kept],
            [shared((stages, len(tile) * tile[0].shape[0], tile[0].shape[1]), tile[0].dtype) for tile in first_tiles],
            *(barriers if self.capability >= 9 else ()),
        )

    def multiply(self, total: Array | None, left: Array | Ref, right: Ref, transposed: bool = False) -> Array:
        """Return `total + left @ right` in fp32. `left` is a value or a tile, and `right` a tile, or its transpose."""
        if total is None:
            total = self.full((left.shape[0], right.shape[0 if transposed else 1]), 0)
        if self.has_wgmma:
            right = right.transpose((1, 0)) if transposed else right
            return pl.run_state(lambda total: plgpu.wgmma(total, left, right))(plgpu.ACC.init(total))

        depth = min(left.shape[1], 2 * COLUMNS // left.dtype.itemsize)
        for start in range(0, left.shape[1], depth):
            part = pl.ds(start, depth)
            b = right.at[:, part].transpose((1, 0)) if transposed else right.at[part]
            if isinstance(left, Array):
                total = _mma_through_memory(total, left[:, start : start + depth], b)
            else:
                total = _mma(total, left.at[:, part], b)
        return total

    def commit(self) -> None:
        """Order the threads' accesses to shared memory before those of wgmma and the TMA."""
        if self.capability >= 9:
            plgpu.commit_smem()

    def vector(self, ref: Ref, axis: int, layout: Any = None) -> Array:
        """Load one number for each index of this axis of a matrix."""
        return plgpu.load(ref, layout=(layout or self.layout).reduce(1 - axis), optimized=False)

    def store(self, ref: Ref, value: Array) -> None:
        def through(buffer: Ref) -> None:
            buffer[...] = value.astype(ref.dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(buffer, ref)
            plgpu.wait_smem_to_gmem(0)

        if self.capability >= 9:
            pl.run_scoped(through, (shared if value.ndim == 2 else plgpu.SMEM)(ref.shape, ref.dtype))
        elif hasattr(plgpu, "store"):  # From jax 0.12 on, an assignment must fill whole sectors.
            plgpu.store(ref, value.astype(ref.dtype), optimized=False)
        else:
            ref[...] = value.astype(ref.dtype)

    def full(self, shape: tuple[int, ...], value: float) -> Array:
        """Return a constant in fp32, as a matrix or as one number for each row."""
        layout = self.layout if len(shape) == 2 else self.layout.reduce(1)
        return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)

    def iota(self, shape: tuple[int, ...], axis: int, layout: Any = None) -> Array:
        return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=layout or self.layout)


def spread(vector: Array, shape: tuple[int, ...], axis: int = 0) -> Array:
    return jax.lax.broadcast_in_dim(vector, shape, [axis])


def shared(shape: tuple[int, ...], dtype: np.dtype) -> Any:
    """Describe a buffer in shared memory, with the widest swizzle that divides its rows."""
    size = np.dtype(dtype).itemsize
    swizzle = int(np.gcd(shape[-1] * size, 128))
    transforms = plgpu.TilingTransform((8, swizzle // size)), plgpu.SwizzleTransform(swizzle)
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def _copy(source: Ref, tile: Ref, barrier: Ref | None) -> None:
    if barrier is None:
        plgpu.copy_gmem_to_smem(source, tile, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)
    else:
        plgpu.copy_gmem_to_smem(source, tile, barrier)


def _mma(total: Array, left: Ref, right: Ref) -> Array:
    a = plgpu.load(left, layout=plgpu.Layout.MMA_LHS(left.dtype))
    b = plgpu.load(right, layout=plgpu.Layout.MMA_RHS(right.dtype))
    return plgpu.mma(total, a, b)


def _mma_through_memory(total: Array, left: Array, right: Ref) -> Array:
    """Mosaic cannot turn a value into an operand of mma within registers."""

    def through(buffer: Ref) -> Array:
        buffer[...] = left
        return _mma(total, buffer, right)

    return pl.run_scoped(through, shared(left.shape, left.dtype))
