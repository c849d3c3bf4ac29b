"""A sheet of an Excel workbook, as the rows of the same table in CSV."""

import warnings
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any

from elm.data.notes import note
from elm.data.readers.cell_text import cell_text
from elm.data.readers.header import MAX_TITLE_LINES, Header, count_title_lines, expected_names
from elm.data.readers.sheet_survey import Survey, Surveyor, awaits_calculation, check_size
from elm.data.readers.text import MAX_ROW_CHARACTERS, TOO_LARGE, Located
from elm.errors import DataError

_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"


def read_workbook(path: Path, columns: Iterable[str] = (), sheet_name: str | None = None) -> Located:
    import openpyxl

    with ExitStack() as stack:
        with _named_faults(path):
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
def _named_faults(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            # They are about styles and other parts that hold no data.
            warnings.filterwarnings("ignore", module="openpyxl")
            yield
    except DataError:
        raise
    except Exception as error:  # openpyxl has no base class for its faults.
        raise DataError(f"{path} is damaged, or is no .xlsx workbook: {str(error)[:200].rstrip('.')}.") from error


def _choose_sheet(
    path: Path, book: Any, name: str | None, columns: Iterable[str], is_uncalculated: bool
) -> tuple[Any, Survey]:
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


def _has_fields(path: Path, sheet: Any, survey: Survey, columns: Iterable[str]) -> bool:
    top = islice(_cells(path, sheet, survey), MAX_TITLE_LINES + 1)
    return bool(expected_names(columns) & {name.strip().lower() for _, cells in top for name in _names(cells)})


def _listed(titles: Iterable[str]) -> str:
    return ", ".join(map(repr, titles))[:200]


def _read_sheet(path: Path, sheet: Any, survey: Survey, columns: Iterable[str]) -> Located:
    rows = dropwhile(lambda row: not "".join(_names(row[1])).strip(), _cells(path, sheet, survey))
    if not (top := list(islice(rows, MAX_TITLE_LINES + 1))):
        _check_table(path, survey, 1)
        return
    titles = count_title_lines([_names(cells) for _, cells in top], columns)
    header_row, cells = top[titles]
    if titles:
        note(f"The header is in row {header_row}, and the rows above it are not used.", always=True)
    _check_table(path, survey, header_row)
    header = Header(_texts(cells, f"{path}, row {header_row}"), f"{path}, row {header_row}")
    for number, cells in chain(top[titles + 1 :], rows):
        place = f"{path}, row {number}"
        if header.is_row(texts := _texts(cells, place)):
            if not header.fits(texts):
                raise DataError(
                    f"{place}: This row has cells to the right of the header, which is in row {header_row}. "
                    "Name their column, or start the sheet with its header."
                )
            yield place, header.named(texts)


def _cells(path: Path, sheet: Any, survey: Survey) -> Iterator[tuple[int, Any]]:
    """The size that a sheet declares is often wrong, so the survey's is used."""
    with closing(sheet.iter_rows(min_row=1, min_col=1, max_row=survey.rows, max_col=survey.columns)) as rows:
        for number in range(1, survey.rows + 1):
            with _named_faults(path):
                cells = [(cell, cell.number_format) for cell in next(rows, ())]
            yield number, cells


def _names(cells: Any) -> list[str]:
    return ["" if cell.value is None else str(cell.value) for cell, _ in cells]


def _texts(cells: Any, place: str) -> list[str]:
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
        with _named_faults(path):
            left, top, _, bottom = range_boundaries(cells)
            is_in_table = bottom >= header_row and top <= survey.rows and left <= survey.columns
        if is_in_table:
            raise DataError(
                f"{path}, row {top}: The cells {cells} are merged, so their value may be meant for one or for all. "
                "Unmerge them, and fill each."
            )
