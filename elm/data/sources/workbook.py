"""Reading an Excel sheet as the rows that the same table would give in CSV."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from decimal import ROUND_HALF_UP, Context, Decimal
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any
from xml.parsers import expat

from elm.data.notes import note
from elm.data.sources.text import (
    MAX_ROW_CHARACTERS,
    MAX_TITLE_LINES,
    TOO_LARGE,
    Located,
    TableHeader,
    count_title_lines,
    expected_names,
)
from elm.errors import DataError

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.cell import Cell
    from openpyxl.worksheet.worksheet import Worksheet

Cells = list[tuple["Cell", str]]
"""A row's cells, each with its number format."""

_DIGITS = 15  # Excel keeps no more, and the stored float may have noise beyond them.
_PLAIN_FORMAT = re.compile(r"(0{1,30})(?:\.(0{1,30}))?(%?)")
_ANY_FLOAT = Context(prec=400, rounding=ROUND_HALF_UP)

MAX_UNPACKED_BYTES = 1 << 30
MAX_OTHER_PART_BYTES = 32 << 20
"""The limit for styles and other parts that are parsed whole."""
MAX_RATIO, SMALL_BYTES = 100, 16 << 20
"""Tables compress about 5 to 30 times, but a small one may compress better."""
MAX_ROWS, MAX_COLUMNS, MAX_CELLS, MAX_DEPTH = 1 << 20, 1 << 14, 50_000_000, 32
_STREAMED = re.compile(r"worksheets/[^/]*\.xml|sharedStrings\.xml|calcChain|/media/|pivotCacheRecords", re.IGNORECASE)
_OPEN_AGAIN = re.compile(rb'fullCalcOnLoad="(1|true)"')

_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"


def cell_text(value: Any, number_format: str | None) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return _unescaped(value).replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, number_format or "General")
    # Excel makes a date of what is typed as 1/2, so the user should hear of it.
    note("Some cells are dates or times, and are read in the form 2024-01-31 13:45:00.")
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        return f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    is_day = isinstance(value, datetime.datetime) and value.time() == datetime.time()
    return str(value.date() if is_day and "h" not in (number_format or "").lower() else value)


def _unescaped(text: str) -> str:
    """XML cannot hold control characters, so Excel writes a carriage return as _x000D_."""
    return re.sub(r"_x(00[01][0-9A-Fa-f])_", lambda code: chr(int(code[1], 16)), text)


def _number(value: float, number_format: str) -> str:
    number = Decimal(value if isinstance(value, int) else f"{value:.{_DIGITS}g}")
    if not (plain := _PLAIN_FORMAT.fullmatch(number_format)):
        if number_format.lower() not in ("general", "@"):
            note(f"Numbers of the format {number_format!r:.40} are read as they are stored, without it.")
        return f"{number:f}"
    whole, decimals, percent = (part or "" for part in plain.groups())
    shown = _ANY_FLOAT.quantize(number.scaleb(2 * len(percent)), Decimal(1).scaleb(-len(decimals)))
    width = len(whole) + (len(decimals) + 1 if decimals else 0)
    return f"{'-' * (shown < 0)}{shown.copy_abs():0{width}f}{percent}"


def check_size(path: Path, archive: zipfile.ZipFile) -> None:
    """Refuse zip bombs. The declared sizes suffice, since zipfile unpacks no more than a part declares."""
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
    """Both counts end at the last value. Formatting alone may reach much further."""
    merged: list[str] = field(default_factory=list)
    uncalculated: tuple[int, int] | None = None
    """The row and column of the last formula that has no value."""


class Surveyor:
    """Scans a sheet's XML for what openpyxl's streaming reader omits: its true size, merged cells and formulas."""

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


def read_workbook(path: Path, columns: Iterable[str] = (), sheet_name: str | None = None) -> Located:
    import openpyxl

    with ExitStack() as stack:
        with _workbook_errors(path):
            file = stack.enter_context(path.open("rb"))
            if file.read(len(_COMPOUND_FILE)) == _COMPOUND_FILE:
                raise DataError(f"{path} has a password, or is an .xls file. Save it as .xlsx with no password.")
            archive = stack.enter_context(zipfile.ZipFile(file))
            check_size(path, archive)
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            stack.enter_context(closing(book))
            sheet, survey = _choose_sheet(path, book, sheet_name, columns, awaits_calculation(archive))
        if survey.rows:
            yield from _read_sheet(path, sheet, survey, columns)


@contextmanager
def _workbook_errors(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            # They are about styles and other parts that hold no data.
            warnings.filterwarnings("ignore", module="openpyxl")
            yield
    except DataError:
        raise
    except Exception as error:  # openpyxl has no base class for its errors.
        raise DataError(f"{path} is damaged, or is not an .xlsx workbook: {str(error)[:200].rstrip('.')}.") from error


def _choose_sheet(
    path: Path, book: "Workbook", name: str | None, columns: Iterable[str], is_uncalculated: bool
) -> tuple["Worksheet", Survey]:
    sheets = {sheet.title: sheet for sheet in book.worksheets}

    def survey_of(title: str) -> Survey:
        with sheets[title]._get_source() as xml:
            return Surveyor(str(path), is_uncalculated).read(xml)

    if name is not None:
        for title in sheets:
            if title.strip().lower() == name.strip().lower():
                return sheets[title], survey_of(title)
        raise DataError(f"{path} has no sheet {name!r}. It has {_listed(sheets)}.")
    filled = {title: survey for title in sheets if (survey := survey_of(title)).rows}
    visible = [title for title in filled if sheets[title].sheet_state == "visible"] or list(filled)
    if len(visible) > 1:
        # A sheet of notes has no header of fields.
        tables = [title for title in visible if _has_fields(path, sheets[title], filled[title], columns)]
        if len(tables) != 1:
            raise DataError(
                f"{path} has the sheets {_listed(visible)}. "
                f"Save one alone, or name it in the source: {{path: {path.name}, name: {(tables or visible)[0]!r}}}."
            )
        visible = tables
    if others := [title for title in filled if title not in visible]:
        note(f"Only the sheet {visible[0]!r} is used, and not {_listed(others)}.", always=True)
    return (sheets[visible[0]], filled[visible[0]]) if visible else (None, Survey())


def _has_fields(path: Path, sheet: "Worksheet", survey: Survey, columns: Iterable[str]) -> bool:
    top = islice(_cells(path, sheet, survey), MAX_TITLE_LINES + 1)
    return bool(expected_names(columns) & {name.strip().lower() for _, cells in top for name in _names(cells)})


def _listed(titles: Iterable[str]) -> str:
    return ", ".join(map(repr, titles))[:200]


def _read_sheet(path: Path, sheet: "Worksheet", survey: Survey, columns: Iterable[str]) -> Located:
    rows = dropwhile(lambda row: not "".join(_names(row[1])).strip(), _cells(path, sheet, survey))
    if not (top := list(islice(rows, MAX_TITLE_LINES + 1))):
        _check_table(path, survey, 1)
        return
    titles = count_title_lines([_names(cells) for _, cells in top], columns)
    header_row, cells = top[titles]
    if titles:
        note(f"The header is in row {header_row}, and the rows above it are not used.", always=True)
    _check_table(path, survey, header_row)
    header = TableHeader(_texts(cells, f"{path}, row {header_row}"), f"{path}, row {header_row}")
    for number, cells in chain(top[titles + 1 :], rows):
        place = f"{path}, row {number}"
        if header.is_row(texts := _texts(cells, place)):
            if not header.fits(texts):
                raise DataError(
                    f"{place}: This row has cells to the right of the header, which is in row {header_row}. "
                    "Name their column, or start the sheet with its header."
                )
            yield place, header.named(texts)


def _cells(path: Path, sheet: "Worksheet", survey: Survey) -> Iterator[tuple[int, Cells]]:
    """The size that a sheet declares is often wrong, so the survey's is used."""
    with closing(sheet.iter_rows(min_row=1, min_col=1, max_row=survey.rows, max_col=survey.columns)) as rows:
        for number in range(1, survey.rows + 1):
            with _workbook_errors(path):
                cells = [(cell, cell.number_format) for cell in next(rows, ())]
            yield number, cells


def _names(cells: Cells) -> list[str]:
    return ["" if cell.value is None else str(cell.value) for cell, _ in cells]


def _texts(cells: Cells, place: str) -> list[str]:
    for cell, _ in cells:
        if cell.data_type == "e":
            raise DataError(f"{place}: The cell {cell.coordinate} holds the error {cell.value}. Fix or clear it.")
    try:
        texts = [cell_text(cell.value, number_format) for cell, number_format in cells]
    except ArithmeticError as error:
        raise DataError(f"{place}: A number is beyond Excel's range.") from error
    if sum(map(len, texts)) > MAX_ROW_CHARACTERS:
        raise DataError(f"{place}: {TOO_LARGE}")
    return texts


def _check_table(path: Path, survey: Survey, header_row: int) -> None:
    """Titles above the header may be merged, and may be formulas."""
    from openpyxl.utils import get_column_letter, range_boundaries

    if survey.uncalculated and survey.uncalculated[0] >= header_row:
        row, column = survey.uncalculated
        raise DataError(
            f"{path}, row {row}: The formula in {get_column_letter(column)}{row} has no stored value. "
            "Open the file in Excel or LibreOffice and save it, or write values."
        )
    for cells in survey.merged:
        with _workbook_errors(path):
            left, top, _, bottom = range_boundaries(cells)
            is_in_table = bottom >= header_row and top <= survey.rows and left <= survey.columns
        if is_in_table:
            raise DataError(
                f"{path}, row {top}: The cells {cells} are merged, so their value may be meant for one or for all. "
                "Unmerge them, and fill each."
            )
