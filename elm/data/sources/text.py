"""Readers for text formats: plain text, JSON, JSON Lines, CSV and TSV, each optionally gzipped."""

import csv
import gzip
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from elm.data.notes import note
from elm.data.rows import PROMPT_FIELDS
from elm.data.tokens import PIECE
from elm.errors import DataError

Located = Iterator[tuple[str, Any]]

# A signed number is no formula. Earlier apostrophes count too, so that adding one can be undone.
_FORMULA = re.compile(r"'*[\t\r\n]*(?:[=@]|[-+](?!(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?\Z|\Z))")
MAX_ROW_CHARACTERS = 8_000_000
TOO_LARGE = f"A row is longer than {MAX_ROW_CHARACTERS:,} characters. Split it, or put the document in a .txt file."

NOT_SPACE = re.compile(r"\S")

MAX_TITLE_LINES = 20
_FIELDS = {*PROMPT_FIELDS, "completion", "output", "text", "text_pair", "label", "chosen", "rejected", "input_ids"}


@dataclass(frozen=True)
class TextFile:
    """A text file's content, read a piece at a time."""

    path: Path

    def __iter__(self) -> Iterator[str]:
        with open_text(self.path) as file:
            while piece := file.read(PIECE):
                yield piece


def file_type(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path} cannot be read: {error}.") from error


def read_document(path: Path) -> Located:
    yield str(path), {"text": TextFile(path)}


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key in {key for key, value in pairs if value is not fields[key]}:
            note(f"The key {key!r:.40} is given twice in one object, and only its last value is used.")
    return fields


class _JsonScanner:
    """Parses JSON values from a file, and holds only a window of it in memory."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self.path, self.file = path, file
        self.text, self.position, self.line = "", 0, 1
        self.decoder = json.JSONDecoder(object_pairs_hook=_object)

    def peek(self) -> str:
        """Return the next character after white space, or an empty string at the end."""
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
        """Double the window, so that a long row is parsed only a few times."""
        more = self.file.read(max(PIECE, len(self.text) - self.position))
        self.text, self.position = self.text[self.position :] + more, 0
        return bool(more)


def read_json(path: Path) -> Located:
    """Read an array of rows or one row after another. Both occur under both suffixes."""
    with open_text(path) as file:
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


def expected_names(columns: Iterable[str]) -> set[str]:
    return _FIELDS | {column.strip().lower() for column in columns}


def count_title_lines(lines: Sequence[Sequence[str]], columns: Iterable[str]) -> int:
    """Count the lines above the header, which is the first line unless a later one has more expected names."""
    names = expected_names(columns)
    cells = [[cell for part in line if (cell := part.strip('" \n').lower())] for line in lines]
    known = [sum(cell in names for cell in row) for row in cells]
    if known[0] and (len(cells[0]) > 1 or max(known) < 2):
        return 0
    for number in range(1, len(lines)):
        is_widest = all(len(above) < len(cells[number]) for above in cells[:number])
        if known[number] > known[0] and (known[number] >= min(2, len(cells[number])) or is_widest):
            return number
    return 0


class TableHeader:
    def __init__(self, cells: Sequence[str], place: str) -> None:
        self.names = names = [name.strip() for name in cells]
        if twice := [name for name in names if name and names.count(name) > 1]:
            raise DataError(f"{place}: Two columns are named {twice[0]!r:.60}. Rename one.")
        self.width = max((number for number, name in enumerate(names, 1) if name), default=0)

    def is_row(self, cells: Sequence[str]) -> bool:
        """Skip blank lines and the repeated headers of joined files. In a single column, the same word may be a row."""
        is_header = self.width > 1 and [cell.strip("\ufeff ") for cell in cells] == self.names
        return bool("".join(cells).strip()) and not is_header

    def fits(self, cells: Sequence[str]) -> bool:
        return len(cells) >= self.width and not "".join(cells[self.width :]).strip()

    def named(self, cells: Sequence[str]) -> dict[str, str]:
        if any(cell.strip() and not name for name, cell in zip(self.names, cells, strict=False)):
            note("A column that has no name in the header is not used.")
        return {name: cell for name, cell in zip(self.names, cells, strict=False) if name}


def as_plain_cell(text: str) -> str:
    """Put an apostrophe before what a spreadsheet would run as a formula. `read_table` removes it again."""
    return f"'{text}" if _FORMULA.match(text) else text


def _unguarded(cells: list[str]) -> list[str]:
    return [cell[1:] if cell[:1] == "'" and _FORMULA.match(cell) else cell for cell in cells]


def read_table(path: Path, columns: Iterable[str] = ()) -> Located:
    """Read CSV or TSV. Every cell stays text."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with open_text(path) as file:
        lines = _bounded_lines(path, file)
        skipped, first = next(((count, line) for count, line in enumerate(lines) if line.strip(",; \t\n")), (0, ""))
        if declared := re.fullmatch(r"sep=(.)\n", first):  # Excel's way to name the separator.
            skipped, first = skipped + 1, next(lines, "")
        top = [first, *islice(lines, MAX_TITLE_LINES)]
        if titles := count_title_lines([re.split(r"[,;\t|]", line) for line in top], columns):
            note(f"The header is on line {skipped + titles + 1}, and the lines above it are not used.", always=True)
        skipped, first, lines = skipped + titles, top[titles], chain(top[titles:], lines)
        separator = declared[1] if declared else _separator(path, first)
        # Spaces after separators are padding only if the header has them too.
        is_spaced = 0 < first.count(separator) == first.count(f"{separator} ")
        reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=is_spaced, strict=True), skipped + 1
        try:
            header = TableHeader(_unguarded(next(reader, [])), f"{path}:{line}")
            line = skipped + reader.line_num + 1
            for cells in reader:
                if header.is_row(cells):
                    if not header.fits(cells):
                        raise DataError(
                            f"{path}:{line}: This row has {len(cells)} cells, but the header on line {skipped + 1} has "
                            f"{header.width}. Start the file with its header, and quote cells that hold {separator!r}."
                        )
                    yield f"{path}:{line}", header.named(_unguarded(cells))
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            if "field limit" in str(error):
                raise DataError(f"{path}:{line}: {TOO_LARGE} Or is a quote never closed?") from error
            hint = "Put a cell that has quotes in quotes, and double those inside it."
            raise DataError(f"{path}:{line}: {error}. {hint}") from error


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
