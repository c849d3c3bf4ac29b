"""Files on disk: the cache folder, locks, atomic writes and checksums."""

import fcntl
import hashlib
import json
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING

from elm.console import notice_once
from elm.errors import CheckpointError, ElmError

if TYPE_CHECKING:
    from concurrent.futures import Executor


def expand_home(path: str | os.PathLike[str]) -> Path:
    """Expand `~`. Unlike `Path.expanduser`, accept a name such as `~draft.png` and a user who has no home."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def cache_directory(name: str) -> Path:
    """Return a folder for files that can be rebuilt, such as compiled programs, kernels and tokenized datasets."""
    root = os.environ.get("ELM_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "elm")
    folder = expand_home(root) / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        cause = f"The cache {folder} cannot be made: {error.strerror}."
        raise ElmError(f"{cause} Set ELM_CACHE to a folder that can be written.") from error
    return folder


def lock_file(file: IO[str], *, wait: bool) -> bool:
    """Lock `file` until it is closed or the process ends. Return False if another process holds the lock."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    except OSError as error:  # Lustre and mounted buckets often have no locks.
        folder = Path(file.name).parent
        notice_once(f"Files in {folder} cannot be locked ({error.strerror}), so keep other runs out of it yourself.")
    return True


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as draft:
        draft.write_text(text, encoding="utf-8")


@contextmanager
def atomic_file(path: Path, *, shared: bool = False) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds. `shared` allows for concurrent writers."""
    draft = path.with_name(f".{uuid.uuid4().hex if shared else path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise CheckpointError(f"Could not write {path}: {error.strerror or error}.") from error


def checksum(content: object) -> str:
    """Return the SHA-256 of bytes, of a text, or of any other value as JSON with sorted keys."""
    content = content if isinstance(content, bytes | str) else json.dumps(content, sort_keys=True)
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()


def checksums(root: Path, names: Iterable[str] = (".",)) -> dict[str, str]:
    """Return the SHA-256 of each file in `root` that has one of these names, or is in a folder that has one."""
    paths = sorted(path for name in names for path in (root / name, *(root / name).rglob("*")) if path.is_file())
    with _readers() as pool:
        sums = list(pool.map(file_checksum, paths))
    return {path.relative_to(root).as_posix(): checksum for path, checksum in zip(paths, sums, strict=True)}


def changed_files(root: Path, expected: Mapping[str, str]) -> list[Path]:
    """Return the files that differ from their `expected` checksums, are missing or cannot be read."""

    def is_intact(name: str) -> bool:
        try:
            return file_checksum(root / name) == expected[name]
        except (OSError, ValueError):
            return False

    with _readers() as pool:
        return [root / name for name, intact in zip(expected, pool.map(is_intact, expected), strict=True) if not intact]


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _readers() -> "Executor":
    from concurrent.futures import ThreadPoolExecutor  # `elm validate` imports this module, and starts no thread.

    return ThreadPoolExecutor(8)


def write_checked(path: Path, content: bytes) -> None:
    """Write an entry of a cache, after a checksum of its name and content."""
    with atomic_file(path, shared=True) as draft:
        draft.write_bytes(checksum(path.name.encode() + content).encode() + content)


def read_checked(path: Path) -> bytes | None:
    """Return what `write_checked` wrote, or None if it is missing or damaged."""
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    stored, content = entry[:64], entry[64:]
    return content if stored == checksum(path.name.encode() + content).encode() else None
