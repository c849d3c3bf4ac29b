"""The step folders in a run's `checkpoints`: list, commit, verify and prune them."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from elm.console import warn
from elm.errors import CheckpointError
from elm.files import changed_files, checksums, lock_file
from elm.hub import files_in

_CHECKSUMS = "checksums.json"
_PROGRESS = "progress/metadata"
_DRAFT = ".partial"


def saved_steps(folder: Path) -> list[int]:
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal())


def draft_of_step(folder: Path, step: int) -> Path:
    return folder / f"{step}{_DRAFT}"


def remove_drafts(folder: Path) -> None:
    """Remove what a killed run left. Orbax adds its own suffix while it writes."""
    for draft in {*folder.glob(f"*{_DRAFT}*"), *folder.glob("*.orbax-checkpoint-tmp*")}:
        shutil.rmtree(draft)


def commit_step(folder: Path, step: int, keep: int | None, best: int | None) -> None:
    """Checksum the draft and move it into place. Only then remove the oldest steps."""
    draft = draft_of_step(folder, step)
    (draft / _CHECKSUMS).write_text(json.dumps(checksums(draft), indent=2) + "\n")
    for path in (*draft.rglob("*"), draft):
        _flush_to_disk(path)
    draft.rename(folder / str(step))
    _flush_to_disk(folder)
    for old in saved_steps(folder)[:-keep] if keep else []:
        if old != best and not _has_other_files(folder / str(old)):
            _remove_unless_read(folder, old)


@contextmanager
def being_read(checkpoint: Path) -> Iterator[None]:
    """Lock the checkpoint, so that a live run does not delete it while it is read."""
    with ExitStack() as stack:
        with suppress(OSError):  # The checks that follow name a file that is missing.
            fcntl.flock(stack.enter_context((checkpoint / _PROGRESS).open()), fcntl.LOCK_SH)
        yield


def _has_other_files(checkpoint: Path) -> bool:
    """Whether the user has put files into it. Version 1 did not list its files."""
    listed = step_checksums(checkpoint)
    return bool(listed and files_in(checkpoint) - {*listed, _CHECKSUMS})


def _remove_unless_read(folder: Path, step: int) -> None:
    with ExitStack() as stack:
        with suppress(FileNotFoundError):
            if not lock_file(stack.enter_context((folder / str(step) / _PROGRESS).open("r+")), wait=False):
                return
        # Rename it first, so that a kill leaves no partial step under a step's name.
        doomed = (folder / str(step)).rename(draft_of_step(folder, step))
    shutil.rmtree(doomed)


def damaged_file(checkpoint: Path) -> Path | None:
    """Return a damaged file, if any. Version 1 has no checksums, so its damage shows only when Orbax reads it."""
    listing = checkpoint / _CHECKSUMS
    if not listing.exists():
        return None if _read_mapping(checkpoint / _PROGRESS).get("format_version") == 1 else listing
    expected = _read_mapping(listing)
    return next(iter(changed_files(checkpoint, expected)), None) if _PROGRESS in expected else listing


def step_checksums(checkpoint: Path) -> dict[str, Any]:
    return _read_mapping(checkpoint / _CHECKSUMS)


def require_whole(checkpoint: Path) -> None:
    if (file := damaged_file(checkpoint)) is not None:
        raise CheckpointError(f"The checkpoint is damaged: {_described(file)}.")


def set_damaged_steps_aside(folder: Path) -> None:
    """Rename damaged checkpoints until the newest one is intact. Nothing is deleted."""
    damaged: dict[Path, Path] = {}
    for step in reversed(saved_steps(folder)):
        if (file := damaged_file(folder / str(step))) is None:
            break
        damaged[folder / str(step)] = file
    else:
        if damaged:
            raise CheckpointError(
                f"Every checkpoint is damaged: {', '.join(map(_described, damaged.values()))}. "
                f"Restore one from a backup, or remove {folder} to train from the start."
            )
    for checkpoint, file in damaged.items():
        names = (checkpoint.with_name(f"{checkpoint.name}.damaged{f'-{n}' if n else ''}") for n in count())
        aside = checkpoint.rename(next(name for name in names if not name.exists()))
        warn(f"A checkpoint is damaged: {_described(file)}. It is now {aside.name}, and is not used.")


def _described(file: Path) -> str:
    if file.name == _CHECKSUMS:
        return f"{file} is missing or broken"
    return f"{file} does not match its entry in {_CHECKSUMS}"


def _read_mapping(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def _flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some mounts cannot flush a folder.
            raise
    finally:
        os.close(descriptor)
