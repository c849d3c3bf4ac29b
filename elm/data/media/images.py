"""Decoding images, turning them into the tiles that a vision tower reads, and placing their tokens in a sequence."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from elm.config.validation import suggestion
from elm.data.media import Media
from elm.data.tokenizer import Tokenizer, import_transformers, without_torch_advice
from elm.errors import CheckpointError, ConfigError, DataError
from elm.hub import Repository

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 1 << 26
"""The limit leaves room for a phone's 50-megapixel photos."""
# Pillow reads others too, some of them by running another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")

_SETTINGS_FILES = ("preprocessor_config.json", "processor_config.json")
_REMEMBERED_SIZES = 1 << 14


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


def decode_image(media: Media) -> "Image":
    """Decode to RGB, rotated as its EXIF data say. Transparent pixels become white."""
    from PIL import Image, ImageOps

    with _image_errors(media), Image.open(io.BytesIO(media.read()), formats=_FORMATS) as stored:
        if stored.width * stored.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        # A phone's JPEG may hold a preview as a second frame.
        if stored.format != "MPO" and getattr(stored, "is_animated", False):
            raise DataError(f"{media.name} has several frames, but elm reads no video. Save one frame of it.")
        image = ImageOps.exif_transpose(stored)
        # Pillow would clip deep pixels at 255. It opens a 16-bit PGM as 32-bit integers.
        if image.mode.startswith("I;16") or (image.mode, stored.format) == ("I", "PPM"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        elif image.mode in ("I", "F"):
            raise DataError(f"{media.name} has signed or 32-bit pixels, whose range is unknown. Save it with 8 bits.")
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


@contextmanager
def _image_errors(media: Media) -> Iterator[None]:
    from PIL import Image, UnidentifiedImageError

    try:
        yield
    except Image.DecompressionBombError as error:
        raise DataError(f"{media.name} has more than the limit of {MAX_PIXELS:,} pixels. Scale it down.") from error
    except UnidentifiedImageError as error:
        raise DataError(f"{media.name} is not an image of a type that elm reads: {', '.join(_FORMATS)}.") from error
    except (OSError, ValueError, SyntaxError) as error:
        raise DataError(f"{media.name} is a broken image: {error}.") from error


@dataclass(frozen=True, kw_only=True)
class ImageFormat(ABC):
    """How a model family reads its image processor's arrays, and writes an image in its text."""

    inputs: ClassVar[tuple[str, ...]] = ("pixel_values",)
    """The processor outputs that the model needs."""
    optional_inputs: ClassVar[tuple[str, ...]] = ()
    grid_positions: ClassVar[bool] = False
    """Whether an image's tokens have positions on several axes."""

    image_id: int
    """The token that the tower's output replaces."""
    patch_size: int
    merge: int

    @property
    def placeholder_id(self) -> int:
        """The token that the chat template writes for an image."""
        return self.image_id

    @property
    def processor_options(self) -> dict[str, Any]:
        return {}

    @abstractmethod
    def tiles(self, arrays: Mapping[str, object]) -> list[Tile]:
        """Return the tiles of all images in `arrays`."""

    def placeholder_text(self, tokenizer: Tokenizer, tiles: list[Tile], arrays: Mapping[str, object]) -> str:
        """Return the text that replaces one image's placeholder."""
        return tokenizer.convert_ids_to_tokens(self.image_id) * sum(tile.tokens for tile in tiles)


@dataclass(frozen=True, kw_only=True)
class SquareFormat(ImageFormat):
    """The format of a vision tower with learned positions for one image size."""

    image_size: int

    def tiles(self, arrays: Mapping[str, Any]) -> list[Tile]:
        pixels, size = arrays["pixel_values"], self.image_size
        if pixels.ndim != 4 or pixels.shape[2:] != (size, size):
            raise DataError(f"pixel_values has the shape {pixels.shape}, but the model reads {size} by {size} pixels.")
        return [make_tile(cut_into_patches(image, self.patch_size), self.merge) for image in pixels]


class ImageLayout(NamedTuple):
    """An image's text and token grids, which depend only on its size."""

    text: str
    grids: tuple[tuple[int, int], ...]

    @property
    def tokens(self) -> int:
        return sum(rows * columns for rows, columns in self.grids)


class ImageReader:
    """Turns images into tiles. The processor loads with the first image, so text-only use does not pay for it."""

    def __init__(
        self, form: ImageFormat, tokenizer: Tokenizer, repository: Repository, overrides: Mapping[str, object]
    ) -> None:
        self.form, self.overrides = form, overrides
        self._tokenizer, self._repository = tokenizer, repository
        self._layouts: dict[tuple[int, int], ImageLayout] = {}
        if overrides:
            _ = self.processor

    @cached_property
    def processor(self) -> Any:
        return load_image_processor(self._repository, self.overrides)

    @cached_property
    def placeholder(self) -> str:
        if (token := self._tokenizer.convert_ids_to_tokens(self.form.placeholder_id)) is None:
            raise CheckpointError(f"The tokenizer lacks the image token {self.form.placeholder_id} of config.json.")
        return token

    @property
    def settings(self) -> list[Any]:
        """Every setting that affects how an image is processed."""
        return [repr(self.form), *map(self._repository.read_optional_json, _SETTINGS_FILES), self.overrides]

    def layout(self, media: Media) -> ImageLayout:
        """The image is decoded even if its layout is known, so that a broken one is found early."""
        image = decode_image(media)
        if (layout := self._layouts.get(image.size)) is None:
            tiles, arrays = self._process(image, media.name)
            text = "" if self._tokenizer is None else self.form.placeholder_text(self._tokenizer, tiles, arrays)
            layout = ImageLayout(text, tuple(tile.grid for tile in tiles))
            if len(self._layouts) < _REMEMBERED_SIZES:
                self._layouts[image.size] = layout
        return layout

    def tiles(self, media: Media) -> list[Tile]:
        return self._process(decode_image(media), media.name)[0]

    def _process(self, image: "Image", name: str) -> tuple[list[Tile], Mapping[str, Any]]:
        options = self.form.processor_options
        try:
            arrays = self.processor([image], return_tensors="np", **options)
            return self.form.tiles(arrays), arrays
        except (ValueError, ZeroDivisionError, DataError) as error:
            raise DataError(f"{name}, of {image.width} by {image.height} pixels, cannot be used: {error}") from error


def load_image_processor(repository: Repository, overrides: Mapping[str, object]) -> Any:
    repository.path("config.json")  # Older settings name no class, which is then found by the model's type.
    if not (files := [repository.path(file) for file in _SETTINGS_FILES if file in repository.files]):
        raise CheckpointError(f"{repository.name} has no {_SETTINGS_FILES[0]}, which says how to read images.")
    try:
        with without_torch_advice():
            auto = import_transformers().AutoImageProcessor
            processor = auto.from_pretrained(files[0].parent, backend="pil", trust_remote_code=False, **overrides)
    except Exception as error:  # transformers has no exception class for these errors.
        raise CheckpointError(f"The image processor of {repository.name} cannot be loaded: {error}") from error
    known = processor.valid_kwargs.__annotations__.keys() - {"return_tensors", "device"}
    for key in sorted(overrides.keys() - known):
        message = f"is not a setting of {type(processor).__name__}.{suggestion(key, known)}"
        raise ConfigError(message, f"model.processor_overrides.{key}")
    return processor
