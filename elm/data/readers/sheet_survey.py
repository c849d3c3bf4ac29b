"""What openpyxl's streaming reader does not tell: a workbook's true size, merged cells, and formulas with no value."""

import re
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO
from xml.parsers import expat

from elm.errors import DataError

MAX_UNPACKED_BYTES = 1 << 30
MAX_OTHER_PART_BYTES = 32 << 20
"""Of the styles and such, which are parsed whole."""
MAX_RATIO, SMALL_BYTES = 100, 16 << 20
"""Tables pack some 5 to 30 times. A small one may pack better."""
MAX_ROWS, MAX_COLUMNS, MAX_CELLS, MAX_DEPTH = 1 << 20, 1 << 14, 50_000_000, 32
_STREAMED = re.compile(r"worksheets/[^/]*\.xml|sharedStrings\.xml|calcChain|/media/|pivotCacheRecords", re.IGNORECASE)
_OPEN_AGAIN = re.compile(rb'fullCalcOnLoad="(1|true)"')


def check_size(path: Path, archive: zipfile.ZipFile) -> None:
    """zipfile unpacks no more than a part declares."""
    total = sum(part.file_size for part in archive.infolist())
    largest = max((part.file_size for part in archive.infolist() if not _STREAMED.search(part.filename)), default=0)
    allowed = min(MAX_UNPACKED_BYTES, max(SMALL_BYTES, MAX_RATIO * path.stat().st_size))
    if total > allowed or largest > MAX_OTHER_PART_BYTES:
        raise DataError(
            f"{path} unpacks to {total >> 20:,} MiB. The limits are {MAX_UNPACKED_BYTES >> 20:,} MiB, "
            f"{MAX_RATIO} times the file's size, and {MAX_OTHER_PART_BYTES >> 20} MiB of styles. Save the sheet as CSV."
        )


def awaits_calculation(archive: zipfile.ZipFile) -> bool:
    """Libraries that write formulas store 0 or nothing as their value, and ask Excel to work them out."""
    return "xl/workbook.xml" in archive.namelist() and bool(_OPEN_AGAIN.search(archive.read("xl/workbook.xml")))


@dataclass
class Survey:
    rows: int = 0
    columns: int = 0
    """Both reach as far as the last value. Formatting alone may reach much further."""
    merged: list[str] = field(default_factory=list)
    uncalculated: tuple[int, int] | None = None
    """The row and column of the last formula that has no value."""


class Surveyor:
    def __init__(self, name: str, zero_is_uncalculated: bool) -> None:
        self.name, self.zero_is_uncalculated, self.survey = name, zero_is_uncalculated, Survey()
        self.row = self.column = self.depth = 0
        self.tag, self.kind = "", ""
        self.texts: dict[str, str] = {}
        """The start of what each element in the cell holds."""

    def read(self, xml: IO[bytes]) -> Survey:
        parser = expat.ParserCreate()
        parser.StartElementHandler, parser.EndElementHandler = self._start, self._end
        parser.CharacterDataHandler = self._text
        parser.ParseFile(xml)
        return self.survey

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        from openpyxl.utils import column_index_from_string

        self.tag, self.depth = name.rpartition(":")[2], self.depth + 1
        if self.tag == "row":
            self.row, self.column = int(attributes.get("r", self.row + 1)), 0
        elif self.tag == "c":
            letters = attributes.get("r", "").rstrip("0123456789")
            self.column = column_index_from_string(letters) if letters else self.column + 1
            self.kind, self.texts = attributes.get("t", "n"), {}
        elif self.tag == "mergeCell":
            self.survey.merged.append(attributes["ref"])
        elif self.tag in ("f", "v", "t"):
            self.texts.setdefault(self.tag, "")
        if self.row > MAX_ROWS or self.column > MAX_COLUMNS or self.depth > MAX_DEPTH:
            raise ValueError("it is larger or nested deeper than any that Excel writes")

    def _text(self, text: str) -> None:
        if self.texts.get(self.tag) == "":
            self.texts[self.tag] = text

    def _end(self, name: str) -> None:
        self.tag, self.depth = "", self.depth - 1
        if name.rpartition(":")[2] != "c" or not ("f" in self.texts or any(self.texts.values())):
            return
        survey, value = self.survey, self.texts.get("v")
        survey.rows, survey.columns = max(survey.rows, self.row), max(survey.columns, self.column)
        if survey.rows * survey.columns > MAX_CELLS:
            raise DataError(f"{self.name} spans more than {MAX_CELLS:,} cells. Clear what lies outside the table.")
        # A formula may give the empty text.
        has_value = bool(value) or (value == "" and self.kind == "str")
        if "f" in self.texts and (not has_value or (value == "0" and self.zero_is_uncalculated)):
            survey.uncalculated = self.row, self.column
