"""Decoding an image, and turning it into tiles and placeholder text with the checkpoint's image processor."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from elm.config.validation import suggestion
from elm.data.media import Media
from elm.data.media.tiles import Tile, cut_into_patches, make_tile
from elm.data.tokenizer import Tokenizer, import_transformers, without_torch_advice
from elm.errors import CheckpointError, ConfigError, DataError
from elm.hub import Repository

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 1 << 26
"""A phone's 50 megapixels fit."""
# Pillow reads others too, some of them by running another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")

_SETTINGS_FILES = ("preprocessor_config.json", "processor_config.json")
_REMEMBERED_SIZES = 1 << 14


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

    def spell(self, tokenizer: Tokenizer, tiles: list[Tile], arrays: Mapping[str, object]) -> str:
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
            text = "" if self._tokenizer is None else self.form.spell(self._tokenizer, tiles, arrays)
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
