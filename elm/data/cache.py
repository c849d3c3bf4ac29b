"""Folders in the token cache. Each is checked whenever it is opened, and written anew if it is damaged."""

import fcntl
import json
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from elm.console import notice

_CHECKSUMS = "checksums.json"
_BLOCK = 1 << 22


def ensure_folder(
    folder: Path, names: Iterable[str], write: Callable[[Path], None], is_current: Callable[[Path], bool] = bool
) -> None:
    """Make sure that `folder` holds the files as `write` left them. An intact, current folder is only read."""
    names = sorted(names)
    if _is_intact(folder, names) and is_current(folder):
        return
    # The jobs of a sweep may want the same folder at once. The lock only spares them from doing the work twice.
    with folder.with_suffix(".lock").open("w") as lock:
        with suppress(OSError):  # Some network file systems have no flock.
            fcntl.flock(lock, fcntl.LOCK_EX)
            for abandoned in folder.parent.glob(f".{folder.name}.*"):
                shutil.rmtree(abandoned, ignore_errors=True)
        if (is_intact := _is_intact(folder, names)) and is_current(folder):
            return
        if folder.exists():
            if not is_intact:
                notice(f"The token cache {folder} is damaged, so the data are tokenized again.")
            shutil.rmtree(folder, ignore_errors=True)
        draft = folder.with_name(f".{folder.name}.{uuid.uuid4().hex}")
        try:
            draft.mkdir()
            write(draft)
            (draft / _CHECKSUMS).write_text(json.dumps(_checksums(draft, names)))
            try:
                draft.rename(folder)
            except OSError:
                if not _is_intact(folder, names):  # Else a job that took no lock was quicker.
                    raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _is_intact(folder: Path, names: list[str]) -> bool:
    try:
        return json.loads((folder / _CHECKSUMS).read_bytes()) == _checksums(folder, names)
    except (OSError, ValueError):
        return False


def _checksums(folder: Path, names: list[str]) -> dict[str, list[int]]:
    checksums = {}
    for name in names:
        with (folder / name).open("rb") as file:
            crc = 0
            while block := file.read(_BLOCK):
                crc = zlib.crc32(block, crc)
            checksums[name] = [file.tell(), crc]
    return checksums
