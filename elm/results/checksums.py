"""SHA-256 sums of files, to find those that have changed since they were written."""

import hashlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_READERS = 8


def checksums(root: Path, names: Iterable[str] = (".",)) -> dict[str, str]:
    """Of the files in `root` with those names, and of all in folders with those names."""
    paths = sorted(path for name in names for path in (root / name, *(root / name).rglob("*")) if path.is_file())
    with ThreadPoolExecutor(_READERS) as pool:
        sums = list(pool.map(_sha256, paths))
    return {path.relative_to(root).as_posix(): checksum for path, checksum in zip(paths, sums, strict=True)}


def changed_files(root: Path, expected: Mapping[str, str]) -> list[Path]:
    """Those that differ, are missing or cannot be read."""

    def is_intact(name: str) -> bool:
        try:
            return _sha256(root / name) == expected[name]
        except (OSError, ValueError):
            return False

    with ThreadPoolExecutor(_READERS) as pool:
        return [root / name for name, intact in zip(expected, pool.map(is_intact, expected), strict=True) if not intact]


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
