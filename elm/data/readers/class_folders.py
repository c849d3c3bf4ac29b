"""Images in a folder for each class, as rows of `image` and `label`."""

from collections.abc import Sequence
from pathlib import Path

from elm.console import counted, notice_once
from elm.errors import DataError

_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".avif", ".heic"}


def read_class_folders(folder: Path, splits: Sequence[str]) -> list[dict[str, str]]:
    """No rows, if it is another kind of folder. The classes may lie in a folder for one of `splits`."""
    inner = (folder / split for split in splits if any((folder / split).glob("*/*")))
    root = next(inner, folder)
    if any(root.glob("metadata.*")) or not any(path.suffix.lower() in _SUFFIXES for path in root.glob("*/*")):
        return []
    # Hidden files and macOS's copies of them are no data.
    files = [path for path in sorted(root.rglob("*")) if path.is_file() and not _is_hidden(path.relative_to(root))]
    images = [path for path in files if path.suffix.lower() in _SUFFIXES]
    if loose := [path for path in images if path.parent == root]:
        raise DataError(f"{loose[0]} lies in no class's folder. Move it into one.")
    if others := sorted({*files} - {*images}):
        notice_once(f"{root} has {counted(len(others), 'other file')}, such as {others[0].name}. Only images are read.")
    return [{"image": str(path.resolve()), "label": path.relative_to(root).parts[0]} for path in images]


def _is_hidden(path: Path) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in path.parts)
