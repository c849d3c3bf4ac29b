"""Rows from files, one at a time, each with the place to name if it is at fault."""

from collections.abc import Callable, Iterable
from pathlib import Path

from elm.data.readers.arrow import read_parquet
from elm.data.readers.json_rows import read_json
from elm.data.readers.table import read_table
from elm.data.readers.text import Located, file_type, read_document
from elm.data.readers.workbook import read_workbook
from elm.errors import DataError

READERS: dict[str, Callable[[Path], Located]] = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_table,
    ".tsv": read_table,
    ".xlsx": read_workbook,
    ".xlsm": read_workbook,
    ".parquet": read_parquet,
    ".txt": read_document,
    ".md": read_document,
}
WORKBOOKS = {suffix for suffix, reader in READERS.items() if reader is read_workbook}
_OTHER_WORKBOOKS = (".xls", ".xlsb", ".ods", ".numbers")


def read_file(path: Path, columns: Iterable[str] = (), sheet: str | None = None) -> Located:
    """The names of `columns` that the user expects help to find a table's header."""
    if file_type(path) in _OTHER_WORKBOOKS:
        raise DataError(f"{path} is a kind of workbook that elm does not read. Save it as .xlsx or CSV.")
    if file_type(path) not in READERS:
        raise DataError(f"{path} is not of a type that elm reads: {', '.join(READERS)}.")
    reader = READERS[file_type(path)]
    if reader is read_workbook:
        return read_workbook(path, columns, sheet)
    return read_table(path, columns) if reader is read_table else reader(path)
