"""The record of a long job's finished work, from which it resumes after a kill."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import IO, Any

from elm.console import notice, warn
from elm.errors import DataError
from elm.files import write_text
from elm.infer.batch_files import as_json
from elm.outputs import file_output


class Journal:
    """A JSON Lines file that is only appended to. Opening it removes a line that a kill has cut short."""

    def __init__(self, path: Path, file: IO[bytes], draft: Path) -> None:
        self._path, self._file = path, file
        self.draft = draft
        """Write the output here once the work is complete."""
        self.size = end = 0
        file.seek(0)
        with suppress(ValueError):
            for line in file:
                if line.endswith(b"\n"):
                    json.loads(line)
                    self.size, end = self.size + 1, end + len(line)
        file.truncate(end)

    def append(self, entry: Any) -> None:
        self._file.write(f"{as_json(entry)}\n".encode(errors="backslashreplace"))
        self._file.flush()
        self.size += 1

    def __iter__(self) -> Iterator[Any]:
        with self._path.open("rb") as file:
            yield from map(json.loads, file)


@contextmanager
def journaled_output(output: Path, identity: Mapping[str, Any], *, restart: bool) -> Iterator[Journal]:
    """Lock `output`, and yield its journal. The journal's draft becomes `output` if the block succeeds.

    A journal is continued only under the same `identity`. Any other is refused, or with `restart` moved aside.
    """
    lines, record = _paths(output, "partial")
    identity = json.loads(as_json(identity))
    with file_output(output) as draft:
        if lines.exists() and lines.stat().st_size and (cause := _difference(record, identity)):
            if not restart:
                raise DataError(
                    f"{lines} is from another job: {cause}. To continue it, restore that. To start anew, remove it "
                    "or choose another --output."
                )
            places = (_paths(output, f"earlier-{number}") for number in count(1))
            lines_aside, record_aside = next(paths for paths in places if not paths[0].exists())
            lines.rename(lines_aside)
            with suppress(FileNotFoundError):
                record.rename(record_aside)
            warn(f"{lines} was from another job: {cause}. It is now {lines_aside.name}.")
        write_text(record, json.dumps(identity, indent=2) + "\n")
        with lines.open("a+b") as file:
            journal = Journal(lines, file, draft)
            try:
                yield journal
            except BaseException:
                if journal.size:
                    notice(f"The work so far is in {lines}. The same command continues from there.")
                else:
                    _remove(lines, record)
                raise
    _remove(lines, record)


def _paths(output: Path, label: str) -> tuple[Path, Path]:
    return output.with_name(f"{output.name}.{label}.jsonl"), output.with_name(f"{output.name}.{label}.settings")


def _remove(*paths: Path) -> None:
    for path in paths:
        path.unlink(missing_ok=True)


def _difference(record: Path, identity: Mapping[str, Any]) -> str | None:
    try:
        stored = dict(json.loads(record.read_bytes()))
    except (OSError, ValueError, TypeError):
        return f"{record.name}, which says what it was made from, is missing or damaged"
    changed = [key for key in {**stored, **identity} if stored.get(key) != identity.get(key)]
    return f"it differs in {', '.join(changed)}" if changed else None
