"""What a fused kernel asks of a Pallas back end for GPUs, so that its arithmetic is written once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from jax import Array

Ref = Any
# A tile is on the chip, in whichever form the back end multiplies.
Tile = Any


@dataclass(frozen=True)
class Blocking:
    """A program keeps `rows` tokens of one side on the chip, and visits the other side's `block` at a time."""

    rows: int
    block: int
    stages: int
    """How many blocks are on the chip at once, so that copies overlap with products."""


class Tiles(Protocol):
    def padded_width(self, width: int) -> int:
        """The next head size that the back end can multiply."""

    def blocking(self, kept_width: int, visited_width: int, dtype: np.dtype) -> Blocking:
        """For tokens that take so many columns on each side."""

    def launch(self, body: Callable[..., None], grid: tuple[int, ...], outputs: Any, blocking: Blocking) -> Any:
        """A function of arrays. It calls `body` with the place in the grid, the inputs and the outputs."""

    def sweep(
        self,
        kept: Sequence[Ref],
        visited: Callable[[Array], Sequence[Sequence[Ref]]],
        steps: Array,
        step: Callable[[Array, Sequence[Tile], Sequence[Tile], Any], Any],
        carry: Any,
        blocking: Blocking,
    ) -> Any:
        """Fold `step` over the tiles that `visited` lists for each step. Each is a stack of pieces."""

    def scores(self, kept: Tile, visited: Tile) -> Array:
        """kept @ visited.T in fp32."""

    def accumulate(self, total: Array, weights: Array, visited: Tile, columns: slice) -> Array:
        """total + weights @ visited[:, columns]."""

    def vector(self, ref: Ref, axis: int) -> Array:
        """Load one number for each index of this axis of the scores."""

    def store(self, ref: Ref, value: Array) -> None: ...

    def full(self, shape: tuple[int, ...], value: float) -> Array:
        """In fp32: a matrix, or one number for each row."""

    def iota(self, shape: tuple[int, ...], axis: int) -> Array: ...


def shared_bytes(capability: float) -> int:
    """The shared memory that a program may fill with tiles, by NVIDIA's table of compute capabilities."""
    return 1024 * (226 if 9 <= capability < 12 else 162 if capability == 8 else 98)
