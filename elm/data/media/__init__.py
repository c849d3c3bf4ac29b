"""Image and audio files in rows and requests. They stay encoded until a batch needs them."""

import base64
import io
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from elm.errors import DataError
from elm.files import expand_home

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_MEDIA_BYTES = 1 << 30


@dataclass(frozen=True)
class Media:
    name: str
    """The name to use in error messages."""
    content: Path | bytes

    def read(self) -> bytes:
        if isinstance(self.content, bytes):
            return self.content
        try:
            if self.content.stat().st_size > MAX_MEDIA_BYTES:
                raise DataError(f"{self.name} is larger than the limit of {MAX_MEDIA_BYTES >> 30} GiB.")
            return self.content.read_bytes()
        except OSError as error:
            raise DataError(f"{self.name} cannot be read: {error.strerror}.") from error


def read_media(value: Any, name: str, folder: Path | None) -> Media:
    """Read a path, a `data:` URL, bytes, a cell of `datasets` or a Pillow image.

    A path is looked up in `folder`, and then in the working directory. Without a `folder` no path is opened.
    """
    if isinstance(value, Media):
        return value
    if isinstance(value, Mapping):
        value = next((value[key] for key in ("bytes", "path", "url") if value.get(key)), value)
    if isinstance(value, bytes):
        return Media(name, value)
    if hasattr(value, "getexif"):
        return Media(name, _as_png(value))
    if not isinstance(value, str | Path) or not (text := str(value).strip()):
        raise DataError(f"{name} must be a path, a data: URL or a file's bytes, and is {value!r:.60}.")
    if text.startswith("data:"):
        return Media(name, _from_data_url(text, name))
    if folder is None:
        raise DataError(f"{name} must be a data: URL. The server fetches no URL and opens no path.")
    if text.startswith(("http://", "https://")):
        raise DataError(f"{name} is a URL, but elm does not download media. Download {text:.100}, and give its path.")
    return Media(text, _find(text, folder))


def _find(name: str, folder: Path) -> Path:
    # A list made on Windows has backslashes.
    paths = [expand_home(variant) for variant in (name, name.replace("\\", "/"))]
    for candidate in (base / path for base in (folder, Path.cwd()) for path in paths):
        try:
            if candidate.is_file():
                return candidate.resolve()
        except OSError as error:
            raise DataError(f"{name:.100} cannot be read: {error.strerror}.") from error
    raise DataError(f"The file {name:.200} does not exist in {folder.resolve()} or in the working directory.")


def _from_data_url(url: str, name: str) -> bytes:
    header, _, payload = url.partition(",")
    try:
        if header.endswith(";base64"):
            return base64.b64decode("".join(payload.split()), validate=True)
    except ValueError as error:
        raise DataError(f"{name} is a data: URL whose base64 is broken: {error}.") from error
    raise DataError(f"{name} is a data: URL that is not in base64. Write data:TYPE;base64,CONTENT.")


def _as_png(image: "Image") -> bytes:
    """Encode a Pillow image losslessly, with its orientation."""
    file = io.BytesIO()
    saved = image if image.mode in ("1", "L", "LA", "I;16", "P", "RGB", "RGBA") else image.convert("RGB")
    saved.save(file, "PNG", compress_level=1, exif=image.getexif())
    return file.getvalue()
