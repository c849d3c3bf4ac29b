"""Rows from files, one at a time, each with the place to name if it is at fault."""

import csv
import gzip
import json
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from elm.data.tokens import PIECE
from elm.errors import DataError

Located = Iterator[tuple[str, Any]]

MAX_ROW_CHARACTERS = 8_000_000
TOO_LARGE = f"A row is longer than {MAX_ROW_CHARACTERS:,} characters. Split it, or put the document in a .txt file."
NOT_SPACE = re.compile(r"\S")


@dataclass(frozen=True)
class Document:
    """A text file's content, read a piece at a time."""

    path: Path

    def __iter__(self) -> Iterator[str]:
        with _open_text(self.path) as file:
            while piece := file.read(PIECE):
                yield piece


def file_type(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path) -> Located:
    if file_type(path) not in READERS:
        raise DataError(f"{path} is not of a type that elm reads: {', '.join(READERS)}.")
    return READERS[file_type(path)](path)


def without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all its neighbours, as nulls. This takes them out again."""
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def from_arrow(row: Mapping[str, Any]) -> dict[str, Any]:
    return {key: without_nulls(value) for key, value in row.items()}


@contextmanager
def _open_text(path: Path) -> Iterator[TextIO]:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path} cannot be read: {error}.") from error


class _JsonScanner:
    """JSON values from a file, of which only a window is held."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self.path, self.file = path, file
        self.text, self.position, self.line = "", 0, 1
        self.decoder = json.JSONDecoder()

    def peek(self) -> str:
        """The next character after white space, or nothing at the end."""
        while not (found := NOT_SPACE.search(self.text, self.position)):
            self._advance(len(self.text))
            if not self._read():
                return ""
        self._advance(found.start())
        return found.group()

    def take(self, character: str) -> bool:
        if taken := self.peek() == character:
            self.position += 1
        return taken

    def value(self) -> tuple[str, Any]:
        place = f"{self.path}:{self.line}"
        while True:
            try:
                value, end = self.decoder.raw_decode(self.text, self.position)
                break
            except json.JSONDecodeError as error:
                # The longest token that the window's end can break, a pair of escapes, has 12 characters.
                unfinished = error.msg.startswith("Unterminated") or error.pos >= len(self.text) - 12
                if unfinished and len(self.text) - self.position > MAX_ROW_CHARACTERS:
                    raise DataError(f"{place}: {TOO_LARGE}") from error
                line = self.line + self.text.count("\n", self.position, error.pos)
                if not (unfinished and self._read()):
                    cause = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise DataError(f"{place}: This row is not valid JSON. {cause}, on line {line}.") from error
            except (RecursionError, ValueError) as error:
                raise DataError(f"{place}: This row is nested too deeply, or has too long a number.") from error
        if end - self.position > MAX_ROW_CHARACTERS:
            raise DataError(f"{place}: {TOO_LARGE}")
        self._advance(end)
        return place, value

    def _advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def _read(self) -> bool:
        """Double what is held, so that a long row is parsed only a few times."""
        more = self.file.read(max(PIECE, len(self.text) - self.position))
        self.text, self.position = self.text[self.position :] + more, 0
        return bool(more)


def _read_json(path: Path) -> Located:
    """An array of rows, or one row after another. People give either form both suffixes."""
    with _open_text(path) as file:
        scanner = _JsonScanner(path, file)
        while scanner.peek():
            if not scanner.take("["):
                yield scanner.value()
                continue
            while not scanner.take("]"):
                yield scanner.value()
                if not scanner.take(",") and scanner.peek() != "]":
                    raise DataError(f"{path}:{scanner.line}: The array lacks a comma or its closing bracket here.")
                scanner.peek()


def _read_table(path: Path) -> Located:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with _open_text(path) as file:
        lines = _bounded_lines(path, file)
        skipped, first = next(((count, line) for count, line in enumerate(lines) if line.strip(",; \t\n")), (0, ""))
        if declared := re.fullmatch(r"sep=(.)\n", first):  # Excel's way to name the separator.
            skipped, separator = skipped + 1, declared[1]
        else:
            separator, lines = _separator(path, first), chain([first], lines)
        reader, line = csv.reader(lines, delimiter=separator, strict=True), skipped + 1
        try:
            header = [name.strip() for name in next(reader, [])]
            if twice := [name for name in header if name and header.count(name) > 1]:
                raise DataError(f"{path}:{line}: Two columns are named {twice[0]!r:.60}. Rename one.")
            width = max((number for number, name in enumerate(header, 1) if name), default=0)
            line = skipped + reader.line_num + 1
            for cells in reader:
                if "".join(cells).strip():
                    if len(cells) < width or "".join(cells[width:]).strip():
                        raise DataError(
                            f"{path}:{line}: This row has {len(cells)} cells, and the header on line {skipped + 1} "
                            f"has {width}. Start the file with its header, and quote cells that hold {separator!r}."
                        )
                    yield f"{path}:{line}", {name: cell for name, cell in zip(header, cells, strict=False) if name}
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            raise DataError(
                f"{path}:{line}: {error}. Put a cell that has quotes in quotes, and double those inside it."
            ) from error


def _bounded_lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise DataError(f"{path}:{number}: {TOO_LARGE}")
        yield line


def _separator(path: Path, header: str) -> str:
    if file_type(path) == ".tsv" and "\t" in header:
        return "\t"
    found = [mark for mark in ",;\t|" if mark in re.sub(r'"[^"]*"', "", header)]
    if len(found) > 1:
        raise DataError(f"{path}: The header has both {found[0]!r} and {found[1]!r}. Quote the names that hold one.")
    return found[0] if found else "\t" if file_type(path) == ".tsv" else ","


def _read_parquet(path: Path) -> Located:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            rows = chain.from_iterable(batch.to_pylist() for batch in file.iter_batches(batch_size=128))
            for number, row in enumerate(rows, 1):
                yield f"{path}, row {number}", from_arrow(row)
    except (pyarrow.ArrowException, OSError) as error:
        raise DataError(f"{path} cannot be read as Parquet: {error}") from error


def _read_document(path: Path) -> Located:
    yield str(path), {"text": Document(path)}


READERS: dict[str, Callable[[Path], Located]] = {
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".json": _read_json,
    ".csv": _read_table,
    ".tsv": _read_table,
    ".parquet": _read_parquet,
    ".txt": _read_document,
    ".md": _read_document,
}
