"""How a token store keeps its examples' media: files by their paths, and what the rows embed as a copy."""

import hashlib
import json
from pathlib import Path
from typing import IO, Any

import numpy as np

from elm.data.media import Media

KEY = "_media"
"""Among an example's stored values."""
FILES = "media_files.json"


class MediaWriter:
    def __init__(self, blobs: IO[bytes]) -> None:
        self._blobs, self._digest = blobs, hashlib.sha256()
        self._stamps: dict[str, list[int] | None] = {}

    def add(self, media: Media) -> list[Any]:
        """What `stored_media` needs to find it again."""
        self._digest.update(hashlib.sha256(media.read()).digest())
        if isinstance(media.content, Path):
            self._stamps[str(media.content)] = _stamp(media.content)
            return [media.name, str(media.content)]
        start = self._blobs.tell()
        return [media.name, [start, start + self._blobs.write(media.content)]]

    def finish(self, folder: Path) -> str:
        """The digest of all that was added, or nothing if nothing was."""
        (folder / FILES).write_text(json.dumps(self._stamps))
        return self._digest.hexdigest() if self._stamps or self._blobs.tell() else ""


def stored_media(entry: list[Any], blobs: np.ndarray) -> Media:
    name, where = entry
    return Media(name, Path(where) if isinstance(where, str) else blobs[slice(*where)].tobytes())


def files_are_unchanged(folder: Path) -> bool:
    """An image's size decides its count of tokens, so a store is made again when a file has changed."""
    return all(_stamp(Path(path)) == stamp for path, stamp in json.loads((folder / FILES).read_bytes()).items())


def _stamp(path: Path) -> list[int] | None:
    return [(status := path.stat()).st_size, status.st_mtime_ns] if path.exists() else None
