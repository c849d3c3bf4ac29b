"""Rows from files, one at a time, each with the place to name if it is at fault."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from elm.console import counted, notice_once
from elm.data.sources.arrow import read_parquet
from elm.data.sources.tables import read_table
from elm.data.sources.text import Located, file_type, read_document, read_json
from elm.data.sources.workbook import read_workbook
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


_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".avif", ".heic"}
_ROW_FILES = READERS.keys() - {".txt", ".md"}


def read_class_folders(folder: Path, splits: Sequence[str], *, needs_split: bool = False) -> list[dict[str, str]]:
    """No rows, if it is another kind of folder. The classes may lie in a folder for one of `splits`."""
    inner = (folder / split for split in splits if any((folder / split).glob("*/*")))
    root = next(inner, folder)
    classes = {path.parent for path in root.glob("*/*") if path.suffix.lower() in _SUFFIXES}
    # One folder of images beside a file of rows holds the images that those rows name.
    has_rows = len(classes) == 1 and any(file_type(path) in _ROW_FILES for path in root.iterdir())
    if not classes or has_rows or any(root.glob("metadata.*")):
        return []
    if needs_split and root == folder:
        raise DataError(f"{folder} has no split {splits[0]!r}, which would be a folder of classes. Remove `split`.")
    # Hidden files and macOS's copies of them are no data.
    files = [path for path in sorted(root.rglob("*")) if path.is_file() and not _is_hidden(path.relative_to(root))]
    images = [path for path in files if path.suffix.lower() in _SUFFIXES]
    if loose := [path for path in images if path.parent == root]:
        raise DataError(f"{loose[0]} lies in no class's folder. Move it into one.")
    if others := sorted({*files} - {*images}):
        notice_once(f"{root} has {counted(len(others), 'other file')}, such as {others[0].name}. Only images are read.")
    return [{"image": str(path.resolve()), "label": path.relative_to(root).parts[0]} for path in images]


def _is_hidden(path: Path) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in path.parts)
