"""Writing results so that a reader, or a rerun after a crash, never meets half of one."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from elm.errors import CheckpointError


def cache_directory(name: str) -> Path:
    """A folder for what can be made again: compiled programs, kernels, token stores."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "elm"
    folder = Path(os.environ.get("ELM_CACHE") or default) / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def write_text(path: Path, text: str) -> None:
    draft = draft_of(path)
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)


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
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield the name of a draft that becomes `path` when the block succeeds."""
    draft = draft_of(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise CheckpointError(f"Could not write {path}: {error.strerror or error}.") from error
