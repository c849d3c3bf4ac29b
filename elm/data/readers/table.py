"""CSV and TSV. Every cell stays text."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from elm.data.notes import note
from elm.data.readers.header import MAX_TITLE_LINES, Header, count_title_lines
from elm.data.readers.text import MAX_ROW_CHARACTERS, TOO_LARGE, Located, file_type, open_text
from elm.errors import DataError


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
            header = Header(next(reader, []), f"{path}:{line}")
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
