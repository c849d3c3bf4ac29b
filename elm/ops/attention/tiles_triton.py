"""Tiles on Pallas's Triton back end, for cards and versions of JAX that the Mosaic GPU form does not reach."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from elm.ops.attention.tiles import Blocking, Ref, Tile

# Cards for desktops give a program 99 kB.
_SHARED_BYTES = 96 * 1024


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
        self,
        kept: Sequence[Ref],
        visited: Callable[[Array], Sequence[Sequence[Ref]]],
        steps: Array,
        step: Callable[[Array, Sequence[Tile], Sequence[Tile], Any], Any],
        carry: Any,
        blocking: Blocking,
    ) -> Any:
        kept_tiles = [ref[...] for ref in kept]

        def visit(index: Array, carry: Any) -> Any:
            return step(index, kept_tiles, [ref[...] for (ref,) in visited(index)], carry)

        return jax.lax.fori_loop(0, steps, visit, carry)

    def scores(self, kept: Tile, visited: Tile) -> Array:
        return self._product(kept, visited.T)

    def accumulate(self, total: Array, weights: Array, visited: Tile, columns: slice) -> Array:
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
