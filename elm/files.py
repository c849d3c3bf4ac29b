"""Writing results so that a reader, or a rerun after a crash, never meets half of one."""

import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from elm.console import notice_once
from elm.errors import CheckpointError, ElmError


def expand_home(path: str | os.PathLike[str]) -> Path:
    """`Path.expanduser` raises on a name such as `~draft.png`, and for a user who has no home."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def cache_directory(name: str) -> Path:
    """A folder for what can be made again: compiled programs, kernels, token stores."""
    root = os.environ.get("ELM_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "elm")
    folder = expand_home(root) / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        cause = f"The cache {folder} cannot be made: {error.strerror}."
        raise ElmError(f"{cause} Set ELM_CACHE to a folder that can be written.") from error
    return folder


def lock_file(file: IO[str], *, wait: bool) -> bool:
    """False if another process holds the lock. It ends when the file is closed, however its process ends."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    except OSError as error:  # Lustre and mounted buckets often have none.
        folder = Path(file.name).parent
        notice_once(f"Files in {folder} cannot be locked ({error.strerror}), so keep other runs out of it yourself.")
    return True


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as draft:
        draft.write_text(text, encoding="utf-8")


def require_vacant(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise CheckpointError(f"{folder} already exists and is not empty. Choose another folder, or remove it.")


@contextmanager
def atomic_folder(folder: Path, *, replace: bool = False) -> Iterator[Path]:
    """Yield a draft that becomes `folder` when the block succeeds. Only `replace` lets it displace content."""
    if not replace:
        require_vacant(folder)
    folder = folder.resolve()
    draft, displaced = draft_of(folder), folder.with_name(f".{folder.name}.old")
    try:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        yield draft
        if replace and folder.exists():
            shutil.rmtree(displaced, ignore_errors=True)
            folder.rename(displaced)
        draft.rename(folder)
        shutil.rmtree(displaced, ignore_errors=True)
    except OSError as error:
        raise CheckpointError(f"Could not write {folder}: {error.strerror or error}.") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def atomic_file(path: Path, *, shared: bool = False) -> Iterator[Path]:
    """Yield the name of a draft that becomes `path` when the block succeeds. Others may write a `shared` one too."""
    draft = draft_of(path.with_name(uuid.uuid4().hex) if shared else path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise CheckpointError(f"Could not write {path}: {error.strerror or error}.") from error
