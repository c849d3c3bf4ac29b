"""Sort tokens into a group of rows for each expert, and back. Groups are padded, so that a tile has one expert."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from elm.ops.common import starts

# Comparing all pairs of so few choices is one kernel, and sorting them several.
_MOST_COMPARED = 2048
Operation = Literal["product", "input gradient", "weight gradient"]


class Tiling(NamedTuple):
    tile: int
    experts: int
    balanced_rows: float
    """The rows that reach these experts if routing is balanced."""

    def max_rows(self, rows: int) -> int:
        """Return an upper bound on `rows` once each group is padded to whole tiles."""
        padding = min(rows, self.experts) * (self.tile - 1)
        return (rows + padding) // self.tile * self.tile

    def padded(self, sizes: Array) -> Array:
        return -(-sizes // self.tile) * self.tile

    @property
    def balanced_tiles(self) -> float:
        """The expected number of tiles, for `elm plan`. On average, half of a group's last tile is padding."""
        tiles = (self.balanced_rows + self.experts * (self.tile - 1) / 2) / self.tile
        return min(self.balanced_rows, max(self.experts, tiles))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Groups:
    sizes: Int[Array, "experts"]
    """The rows in each group, padding included."""
    tiling: Tiling = field(metadata={"static": True})

    @property
    def used_tiles(self) -> Int[Array, ""]:
        return self.sizes.sum() // self.tiling.tile

    def owners(self, rows: int) -> Int[Array, "tiles"]:
        """Return the expert of each tile. Past the last group it is an expert that does not exist."""
        tile_starts = jnp.arange(0, rows, self.tiling.tile)
        return (tile_starts[:, None] >= self.sizes.cumsum()).sum(1)

    def in_steps(self, step: int, *arrays: Array) -> tuple[Array, ...]:
        """Pad each group of the arrays' rows with zeros, to a multiple of `step`. Return them and the new sizes."""
        if self.tiling.tile % step == 0:
            return *arrays, self.sizes
        tiling = self.tiling._replace(tile=step)
        sizes, rows = tiling.padded(self.sizes), tiling.max_rows(len(arrays[0]))
        owners = Groups(sizes, tiling).owners(rows).repeat(step)
        offsets = jnp.arange(rows) - starts(sizes)[owners]
        sources = jnp.where(offsets < self.sizes[owners], starts(self.sizes)[owners] + offsets, rows)
        return *(array.at[sources].get(mode="fill", fill_value=0) for array in arrays), sizes


class Permutation(NamedTuple):
    """An index out of range stands for padding, or for a choice that has no row."""

    row_of_choice: Int[Array, "tokens top_k"]
    choice_of_row: Int[Array, "rows"]

    def by_choice(self) -> "Permutation":
        """Return the permutation for values that belong to a choice instead of a token."""
        return self._replace(row_of_choice=self.row_of_choice.reshape(-1, 1))


@jax.named_scope("sort")
def sort_by_expert(choices: Int[Array, "tokens top_k"], tiling: Tiling) -> tuple[Permutation, Int[Array, "experts"]]:
    """Return the permutation, and how often each expert was chosen. A choice outside these experts gets no row."""
    count, rows, numbers = tiling.experts, tiling.max_rows(choices.size), jnp.arange(choices.size)
    chosen = jnp.where(choices < 0, count, choices).clip(max=count).ravel()
    sizes = (chosen[:, None] == jnp.arange(count)).sum(0)
    if choices.size <= _MOST_COMPARED:
        ranks = ((chosen[:, None] == chosen) & (numbers < numbers[:, None])).sum(1)
    else:
        in_order, order = jax.lax.sort_key_val(chosen, numbers)
        ranks = jnp.zeros_like(numbers).at[order].set(numbers - starts(sizes)[in_order], unique_indices=True)
    row_of_choice = jnp.where(chosen < count, starts(tiling.padded(sizes))[chosen] + ranks, rows)
    choice_of_row = jnp.full(rows, choices.size).at[row_of_choice].set(numbers, mode="drop")
    return Permutation(row_of_choice.reshape(choices.shape), choice_of_row), sizes


@jax.custom_vjp
def dispatch(x: Float[Array, "tokens width"], permutation: Permutation) -> Float[Array, "rows width"]:
    top_k = permutation.row_of_choice.shape[1]
    with jax.named_scope("dispatch"):
        return x.at[permutation.choice_of_row // top_k].get(mode="fill", fill_value=0)


@jax.custom_vjp
def combine(rows: Float[Array, "rows width"], permutation: Permutation) -> Float[Array, "tokens width"]:
    """Sum each token's rows. This is the transpose of `dispatch`, so neither gradient needs a scatter."""
    with jax.named_scope("combine"):
        by_choice = rows.at[permutation.row_of_choice].get(mode="fill", fill_value=0)
        return by_choice.sum(1, dtype=jnp.float32).astype(rows.dtype)


dispatch.defvjp(lambda x, moves: (dispatch(x, moves), moves), lambda moves, rows: (combine(rows, moves), None))
combine.defvjp(lambda rows, moves: (combine(rows, moves), moves), lambda moves, x: (dispatch(x, moves), None))
