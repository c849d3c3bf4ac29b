"""The one way to write an output: locked, whole or not at all, and leaving alone what elm did not write.

Each output has a hidden work folder, which holds its lock and its draft. A new folder is the draft, renamed. A folder
that exists may be a mount point, the working directory or a git clone, so it stays, and the draft's files move into it.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from elm.console import notice
from elm.errors import CheckpointError
from elm.files import changed_files, checksums, lock_file
from elm.hub import Repository, files_in
from elm.provenance import RECORD_FILE, STAGE_FILE, Origin, Record, record_of

_WORK_INSIDE = ".elm.partial"
# A freshly formatted disk has the first, and file managers leave the second.
_NOT_CONTENT = {"lost+found", ".DS_Store", _WORK_INSIDE, STAGE_FILE}
# No loader opens a folder without one of these, so they are removed first and added last.
_ENTRY_FILES = ("config.json", "adapter_config.json")


def require_vacant(folder: Path) -> None:
    if (folder / _WORK_INSIDE / "whole").is_dir():
        return  # `folder_output` finishes what was interrupted, and then decides.
    if folder.exists() and (not folder.is_dir() or {path.name for path in folder.iterdir()} - _NOT_CONTENT):
        raise CheckpointError(f"{folder} already exists and is not empty. Choose another folder, or remove it.")


def require_new_file(path: Path) -> None:
    if os.path.lexists(path):
        raise CheckpointError(f"{path} already exists. Choose another name, or remove it.")


def require_replaceable(folder: Path) -> None:
    """Refuse a folder with weights that elm did not write, since new weights would replace or shadow them."""
    if not folder.is_dir() or (folder / _WORK_INSIDE / "whole").is_dir():
        return
    unchanged = _unchanged_files(folder)
    for path in sorted(folder.glob("*")):
        if _is_weights(path.name) and path.name not in unchanged:
            raise CheckpointError(
                f"{path} is not as elm wrote it, and new weights would replace it. Move it away first."
            )


@contextmanager
def folder_output(folder: Path, *, replace: bool = False) -> Iterator[Path]:
    """Yield an empty draft, whose files are in `folder` once the block succeeds. The block must call `write_record`.

    Without `replace`, the folder must be new or empty. With it, the files that elm wrote there before make way.
    """
    check = require_replaceable if replace else require_vacant
    if not replace:
        require_vacant(folder)
    target = folder.resolve()
    work = target / _WORK_INSIDE if target.is_dir() else _work_beside(target)
    with _claimed(work, folder):
        draft, whole = work / "draft", work / "whole"
        if whole.is_dir():
            _move_in(whole, target)
        check(folder)
        draft.mkdir()
        yield draft
        check(folder)
        if target.is_dir():
            _move_in(draft.rename(whole), target)
        else:
            draft.rename(target)


def draft_of_folder(folder: Path) -> Path:
    """Return the draft of a `folder_output` that another process holds open."""
    beside = _work_beside(target := folder.resolve()) / "draft"
    return inside if (inside := target / _WORK_INSIDE / "draft").is_dir() else beside


@contextmanager
def file_output(path: Path) -> Iterator[Path]:
    """Yield the name of a draft, which becomes the new file `path` once the block succeeds."""
    require_new_file(path)
    with _claimed(work := _work_beside(path), path):
        require_new_file(path)
        (work / "draft").mkdir()
        yield (draft := work / "draft" / path.name)
        require_new_file(path)
        draft.rename(path)


def write_record(draft: Path, origin: Origin) -> None:
    """Write `elm.json` with the draft's checksums. Call this after every other file is written."""
    _save(draft, Record(**dict(origin), files=checksums(draft)))


def keep_copy(path: Path) -> Path:
    """Copy an edited file to a free name beside it, such as `config.edited.yaml`."""
    return Path(shutil.copy(path, _free_name(path, "edited")))


def move_aside(path: Path) -> None:
    """Give a file that is in the way a free name beside it, such as `scores.samples.earlier.jsonl`."""
    if os.path.lexists(path):
        notice(f"The earlier {path.name} is now {path.rename(_free_name(path, 'earlier'))}.")


def _work_beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


@contextmanager
def _claimed(work: Path, output: Path) -> Iterator[None]:
    """Lock the work folder. The lock ends with the process, however that ends, and the next writer cleans up."""
    try:
        work.mkdir(parents=True, exist_ok=True)
        with (work / "lock").open("w") as lock:
            # A writer that has just finished removes the file that this one opened.
            if not lock_file(lock, wait=False) or not os.fstat(lock.fileno()).st_nlink:
                raise CheckpointError(f"{output} is being written by another command. Choose another name, or wait.")
            try:
                shutil.rmtree(work / "draft", ignore_errors=True)
                yield
            finally:
                if not (work / "whole").exists():
                    shutil.rmtree(work, ignore_errors=True)
    except OSError as error:
        raise CheckpointError(f"Could not write {output}: {error.strerror or error}.") from error


def _move_in(whole: Path, folder: Path) -> None:
    """Replace elm's files in `folder` by those of a finished draft. After a crash, calling it again completes that."""
    if (whole / RECORD_FILE).exists():
        new, old = Record.model_validate_json((whole / RECORD_FILE).read_bytes()), _record_in(folder)
        unchanged = _unchanged_files(folder)
        waiting = sorted((name for name in new.files if (whole / name).exists()), key=_ENTRY_FILES.__contains__)
        for name in sorted(unchanged - (new.files.keys() - {*waiting}), key=_ENTRY_FILES.__contains__, reverse=True):
            (folder / name).unlink()
        for name in waiting:
            place = folder / name
            place.parent.mkdir(parents=True, exist_ok=True)
            if not os.path.lexists(place):
                (whole / name).rename(place)
                continue
            is_updated = old is None or old.files.get(name) != new.files[name]
            if is_updated and changed_files(folder, {name: new.files[name]}):
                beside = (whole / name).rename(_free_name(place, "elm"))
                new.files[beside.relative_to(folder).as_posix()] = new.files[name]
                notice(f"{place} is yours, so it stays. What elm would have written there is in {beside.name}.")
        _save(whole, new)
        (whole / RECORD_FILE).replace(folder / RECORD_FILE)
    shutil.rmtree(whole)


def _record_in(folder: Path) -> Record | None:
    return record_of(Repository(str(folder)))


def _unchanged_files(folder: Path) -> set[str]:
    """Return the files that elm wrote, and that nobody has edited."""
    if (record := _record_in(folder)) is None:
        return set()
    present = files_in(folder)
    if not record.files:  # elm 0.1 kept no checksums, so only the weights are known to be elm's.
        return set(filter(_is_weights, present))
    # Only names found in the folder count, so no record can name a file outside it.
    listed = {name: checksum for name, checksum in record.files.items() if name in present}
    return listed.keys() - {path.relative_to(folder).as_posix() for path in changed_files(folder, listed)}


def _is_weights(name: str) -> bool:
    return name.startswith(("model.", "model-", "adapter_model.")) and name.endswith((".safetensors", ".index.json"))


def _free_name(path: Path, label: str) -> Path:
    names = (path.with_name(f"{path.stem}.{label}{f'-{n}' if n > 1 else ''}{path.suffix}") for n in count(1))
    return next(name for name in names if not os.path.lexists(name))


def _save(folder: Path, record: Record) -> None:
    (folder / RECORD_FILE).write_text(record.model_dump_json(indent=2, exclude_none=True) + "\n", encoding="utf-8")
