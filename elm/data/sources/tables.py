"""CSV and TSV. Every cell stays text."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from elm.data.notes import note
from elm.data.rows import PROMPT_FIELDS
from elm.data.sources.text import MAX_ROW_CHARACTERS, TOO_LARGE, Located, file_type, open_text
from elm.errors import DataError

MAX_TITLE_LINES = 20
_FIELDS = {*PROMPT_FIELDS, "completion", "output", "text", "text_pair", "label", "chosen", "rejected", "input_ids"}


def expected_names(columns: Iterable[str]) -> set[str]:
    return _FIELDS | {column.strip().lower() for column in columns}


def count_title_lines(lines: Sequence[Sequence[str]], columns: Iterable[str]) -> int:
    """The header is the first line, unless a later one has more of the expected names and looks no less like one."""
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
        """Joined files repeat their header. In a single column, the same word may be a row."""
        is_header = self.width > 1 and [cell.strip("\ufeff ") for cell in cells] == self.names
        return bool("".join(cells).strip()) and not is_header

    def fits(self, cells: Sequence[str]) -> bool:
        return len(cells) >= self.width and not "".join(cells[self.width :]).strip()

    def named(self, cells: Sequence[str]) -> dict[str, str]:
        if any(cell.strip() and not name for name, cell in zip(self.names, cells, strict=False)):
            note("A column that has no name in the header is not used.")
        return {name: cell for name, cell in zip(self.names, cells, strict=False) if name}


def read_table(path: Path, columns: Iterable[str] = ()) -> Located:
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
        # Whoever types a space after each separator does so in the header too. Otherwise it is part of the cell.
        is_spaced = 0 < first.count(separator) == first.count(f"{separator} ")
        reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=is_spaced, strict=True), skipped + 1
        try:
            header = TableHeader(next(reader, []), f"{path}:{line}")
            line = skipped + reader.line_num + 1
            for cells in reader:
                if header.is_row(cells):
                    if not header.fits(cells):
                        raise DataError(
                            f"{path}:{line}: This row has {len(cells)} cells, and the header on line {skipped + 1} has "
                            f"{header.width}. Start the file with its header, and quote cells that hold {separator!r}."
                        )
                    yield f"{path}:{line}", header.named(cells)
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            if "field limit" in str(error):
                raise DataError(f"{path}:{line}: {TOO_LARGE} Or is a quote never closed?") from error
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
