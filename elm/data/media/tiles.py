"""Tiles of patches, which a vision tower reads, and the positions of their tokens in a sequence."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from elm.errors import DataError


@dataclass(eq=False)
class Tile:
    """An image or a crop whose patches attend to each other. Patches that merge into one token are adjacent."""

    pixels: np.ndarray
    """[patches, values]"""
    places: np.ndarray
    """[patches, 5]: the row and column, the tile's rows and columns, and the patch's number within its window."""
    grid: tuple[int, int]
    """The rows and columns of its tokens."""
    order: np.ndarray
    """For each token in text order, its index in the tower's output."""
    features: dict[object, np.ndarray] = field(default_factory=dict)
    """Cached outputs of vision towers."""

    @property
    def tokens(self) -> int:
        return len(self.order)


def cut_into_patches(image: np.ndarray, size: int) -> np.ndarray:
    """Reshape [channels, height, width] to [rows, columns, values]. Partial patches are dropped."""
    channels, rows, columns = len(image), image.shape[1] // size, image.shape[2] // size
    patches = image[:, : rows * size, : columns * size].reshape(channels, rows, size, columns, size)
    return patches.transpose(1, 3, 0, 2, 4).reshape(rows, columns, -1)


def make_tile(patches: np.ndarray, merge: int, window: int | None = None) -> Tile:
    """`patches` is [rows, columns, values]. The patches of each attention `window`, in tokens, become adjacent."""
    rows, columns = patches.shape[:2]
    if rows % merge or columns % merge or not rows * columns:
        raise DataError(f"The image has {rows} by {columns} patches, but the model needs multiples of {merge}.")
    grid = rows // merge, columns // merge
    token_rows, token_columns = np.indices(grid).reshape(2, -1)
    side = window or max(grid)
    windows = token_rows // side * grid[1] + token_columns // side
    tokens = np.argsort(windows, kind="stable")
    row_in_token, column_in_token = np.indices((merge, merge)).reshape(2, -1)
    row = (token_rows[tokens, None] * merge + row_in_token).ravel()
    column = (token_columns[tokens, None] * merge + column_in_token).ravel()
    windows = windows[tokens].repeat(merge**2)
    within = np.arange(len(row)) - np.searchsorted(windows, windows)
    places = np.stack(np.broadcast_arrays(row, column, rows, columns, within), axis=1).astype(np.int32)
    return Tile(np.asarray(patches[row, column], np.float32), places, grid, np.argsort(tokens))


def tiles_by_token(is_image: np.ndarray, tiles: Sequence[Tile]) -> np.ndarray:
    """Return each token's tile, or 0 for a text token."""
    counts = [tile.tokens for tile in tiles]
    if is_image.sum() != sum(counts):
        raise DataError(f"The text has {is_image.sum()} image tokens, but its images make {sum(counts)}.")
    by_token = np.zeros(is_image.shape, object)
    by_token[is_image] = np.array(tiles, object).repeat(counts)
    return by_token


def tiles_in(row: np.ndarray) -> Iterator[tuple[Tile, np.ndarray, np.ndarray]]:
    """Yield each tile in a row of `tiles_by_token`, its tokens' columns, and their indices in the tower's output."""
    for tile in dict.fromkeys(row[row.astype(bool)]):
        columns = np.flatnonzero(row == tile)
        # Both sides of a pair show the same tile.
        yield tile, columns, tile.order[np.arange(len(columns)) % tile.tokens]


def grid_positions(is_image: np.ndarray, grids: Sequence[tuple[int, int]]) -> np.ndarray:
    """Return a sequence's (time, height, width) positions. An image advances them by its longer side."""
    positions = np.zeros((len(is_image), 3), np.int32)
    starts = np.flatnonzero(is_image)[np.cumsum([0, *(rows * columns for rows, columns in grids)])[:-1]]
    done = following = 0
    for start, grid in zip(starts, grids, strict=True):
        positions[done:start] = following + np.arange(start - done)[:, None]
        following += start - done
        done = start + grid[0] * grid[1]
        positions[start:done] = following + np.indices((1, *grid)).reshape(3, -1).T
        following += max(grid)
    positions[done:] = following + np.arange(len(positions) - done)[:, None]
    return positions
