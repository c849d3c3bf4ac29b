"""The images of a prompt. They stay encoded until a step needs their tokens."""

import hashlib
from bisect import bisect_right
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import NamedTuple, TypeVar

import numpy as np

from elm.data.media.images import ImageReader, Tile, grid_positions
from elm.data.media.markers import ImageMarkers
from elm.errors import DataError

T = TypeVar("T")
# A 12-megapixel image takes over 100 MB while it is decoded, and the allocator keeps much of that for its thread.
_THREADS = ThreadPoolExecutor(2, "image")


class MediaSpan(NamedTuple):
    """The tokens of an image or of audio. Their ids do not depend on the content, so the digest is hashed too."""

    start: int
    stop: int
    digest: bytes


def on_image_thread(work: Callable[[], T]) -> T:
    return _THREADS.submit(work).result()


class PromptImages:
    def __init__(self, reader: ImageReader, markers: ImageMarkers, ids: list[int]) -> None:
        is_image = np.equal(ids, reader.form.image_id)
        self._reader, self._media = reader, markers.shown or []
        self._layouts = markers.layouts
        if markers.count_within(np.array(ids)) != len(self._media):
            raise DataError("The tokenizer does not read the image token as one token.")
        self._columns = np.flatnonzero(is_image)
        bounds = [0, *accumulate(layout.tokens for layout in self._layouts)]
        self.spans = tuple(
            MediaSpan(
                int(self._columns[start]), int(self._columns[stop - 1]) + 1, hashlib.sha256(media.read()).digest()
            )
            for media, start, stop in zip(self._media, bounds, bounds[1:], strict=False)
        )
        # For each tile, this is its image and its index there. `_starts` has its offset among the image tokens.
        self._tiles = [(image, tile) for image, layout in enumerate(self._layouts) for tile in range(len(layout.grids))]
        grids = [grid for layout in self._layouts for grid in layout.grids]
        self._starts = [0, *accumulate(rows * columns for rows, columns in grids)]
        self._positions = grid_positions(is_image, grids) if reader.form.grid_positions else None
        self._decoded: tuple[int, list[Tile]] | None = None

    def lie_in(self, start: int, stop: int) -> bool:
        return bool(np.searchsorted(self._columns, start) < np.searchsorted(self._columns, stop))

    def shift_at(self, position: int) -> int:
        """Return how far a text token's rotary position is from its place."""
        if self._positions is None:
            return 0
        known = min(position, len(self._positions) - 1)
        return int(self._positions[known, 0]) - known

    def positions(self, start: int, stop: int) -> np.ndarray:
        """Return the RoPE positions of this range, as [tokens, 3]."""
        positions = (np.arange(start, stop) + self.shift_at(stop))[:, None].repeat(3, axis=1)
        if self._positions is not None:
            known = self._positions[start:stop]
            positions[: len(known)] = known
        return positions

    def features(
        self, start: int, stop: int, encode: Callable[[list[Tile]], list[np.ndarray]]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices and features of the image tokens in this range. Only their tiles are encoded."""
        first, last = np.searchsorted(self._columns, [start, stop]).tolist()
        numbers = range(bisect_right(self._starts, first) - 1, bisect_right(self._starts, last - 1))
        tiles = [self._tile(*self._tiles[number]) for number in numbers]
        joined = np.concatenate([output[tile.order] for tile, output in zip(tiles, encode(tiles), strict=True)])
        if last == len(self._columns):
            self._decoded = None
        skipped = first - self._starts[numbers[0]]
        return self._columns[first:last], joined[skipped : skipped + last - first]

    def _tile(self, image: int, number: int) -> Tile:
        if self._decoded is None or self._decoded[0] != image:
            tiles = self._reader.tiles(self._media[image])
            if tuple(tile.grid for tile in tiles) != self._layouts[image].grids:
                raise DataError(f"{self._media[image].name} changed while its request waited.")
            self._decoded = image, tiles
        return self._decoded[1][number]
