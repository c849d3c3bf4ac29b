"""Rows in groups, one for each expert. Zeros fill each group to whole tiles, so that a tile has one expert."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int


class Tiling(NamedTuple):
    tile: int
    experts: int
    balanced_rows: float
    """The rows that reach these experts if routing is balanced."""

    def max_rows(self, rows: int) -> int:
        """An upper bound on `rows` once each group is padded to whole tiles."""
        padding = min(rows, self.experts) * (self.tile - 1)
        return (rows + padding) // self.tile * self.tile

    def padded(self, sizes: Array) -> Array:
        return -(-sizes // self.tile) * self.tile

    @property
    def balanced_tiles(self) -> float:
        """For `elm plan`. On average, half of a group's last tile is padding."""
        tiles = (self.balanced_rows + self.experts * (self.tile - 1) / 2) / self.tile
        return min(self.balanced_rows, max(self.experts, tiles))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Groups:
    sizes: Int[Array, "experts"]
    """In rows, padding included."""
    tiling: Tiling = field(metadata={"static": True})

    @property
    def used_tiles(self) -> Int[Array, ""]:
        return self.sizes.sum() // self.tiling.tile

    def owners(self, rows: int) -> Int[Array, "tiles"]:
        """The expert of each tile. Past the last group it is one that does not exist."""
        tile_starts = jnp.arange(0, rows, self.tiling.tile)
        return (tile_starts[:, None] >= self.sizes.cumsum()).sum(1)


def starts(sizes: Array, axis: int = 0) -> Array:
    """The offsets of consecutive runs: an exclusive cumulative sum."""
    return sizes.cumsum(axis) - sizes
