"""From an image's file to upright RGB pixels."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from elm.data.media import Media
from elm.errors import DataError

MAX_PIXELS = 1 << 26
"""A phone's 50 megapixels fit."""
# Pillow reads others too, some of them by running another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")


def decode_image(media: Media) -> Any:
    """A Pillow image, turned as its camera says. What is transparent becomes white."""
    from PIL import Image, ImageOps

    with _named_faults(media), Image.open(io.BytesIO(media.read()), formats=_FORMATS) as stored:
        if stored.width * stored.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        # A phone's JPEG may hold a preview as a second frame.
        if stored.format != "MPO" and getattr(stored, "is_animated", False):
            raise DataError(f"{media.name} has several frames, and elm reads no video. Save one frame of it.")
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
def _named_faults(media: Media) -> Iterator[None]:
    from PIL import Image, UnidentifiedImageError

    try:
        yield
    except Image.DecompressionBombError as error:
        raise DataError(f"{media.name} has more than the limit of {MAX_PIXELS:,} pixels. Scale it down.") from error
    except UnidentifiedImageError as error:
        raise DataError(f"{media.name} is no image of a type that elm reads: {', '.join(_FORMATS)}.") from error
    except (OSError, ValueError, SyntaxError) as error:
        raise DataError(f"{media.name} is a broken image: {error}.") from error
