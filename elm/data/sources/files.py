"""Reading files by their suffix, with the readers for Parquet and for folders of labelled images.

A reader takes a path and yields `(location, row)`. To add a file type, list its reader in `READERS`.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from elm.console import counted, notice_once
from elm.data.labels import with_class_names
from elm.data.sources.text import (
    MAX_ROW_CHARACTERS,
    TOO_LARGE,
    Located,
    file_type,
    read_document,
    read_json,
    read_table,
)
from elm.data.sources.workbook import read_workbook
from elm.errors import DataError

_BATCH_ROWS, _BATCH_BYTES = 128, 1 << 28
_MAX_ROW_BYTES = 4 * MAX_ROW_CHARACTERS  # UTF-8 has up to four bytes for a character.

_OTHER_WORKBOOKS = (".xls", ".xlsb", ".ods", ".numbers")

_IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".avif", ".heic"}


def read_parquet(path: Path) -> Located:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            classes, number = _class_names(file.schema_arrow.metadata or {}), 0
            for group_index in range(file.num_row_groups):
                group = file.metadata.row_group(group_index)
                if group.total_byte_size > _MAX_ROW_BYTES * max(1, group.num_rows):
                    raise DataError(f"{path}, from row {number + 1}: {TOO_LARGE}")
                # A cell is stored once however often it is repeated, so each row may be as large as its group.
                size = min(_BATCH_ROWS, max(1, _BATCH_BYTES // max(1, group.total_byte_size)))
                for batch in file.iter_batches(batch_size=size, row_groups=[group_index]):
                    is_large = batch.nbytes > MAX_ROW_CHARACTERS
                    parts = (batch.slice(index, 1) for index in range(len(batch))) if is_large else [batch]
                    for row in (row for part in parts for row in part.to_pylist()):
                        number += 1
                        if is_large and _characters(row) > MAX_ROW_CHARACTERS:
                            raise DataError(f"{path}, row {number}: {TOO_LARGE}")
                        yield f"{path}, row {number}", with_class_names(from_arrow(row), classes)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise DataError(f"{path} cannot be read as Parquet: {error}") from error


def _class_names(metadata: Mapping[bytes, bytes]) -> dict[str, list[str]]:
    """The `datasets` library records its features in the files that it writes."""
    features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features") or {}
    items = {column: kind.get("feature", kind) for column, kind in features.items() if isinstance(kind, dict)}
    return {
        column: feature["names"]
        for column, feature in items.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and "names" in feature
    }


def _characters(value: object) -> int:
    if isinstance(value, Mapping | list):
        return sum(map(_characters, value.values() if isinstance(value, Mapping) else value))
    return len(value) if isinstance(value, str | bytes) else 1


def from_arrow(row: Mapping[str, object]) -> dict[str, Any]:
    return {key: _without_nulls(value) for key, value in row.items()}


def _without_nulls(value: object) -> object:
    """Remove the nulls that Arrow adds to each object for the keys of its neighbours."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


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


def read_file(path: Path, columns: Iterable[str] = (), sheet: str | None = None) -> Located:
    """The expected `columns` help to find a table's header."""
    if file_type(path) in _OTHER_WORKBOOKS:
        raise DataError(f"{path} is a kind of workbook that elm does not read. Save it as .xlsx or CSV.")
    if file_type(path) not in READERS:
        raise DataError(f"{path} is not of a type that elm reads: {', '.join(READERS)}.")
    reader = READERS[file_type(path)]
    if reader is read_workbook:
        return read_workbook(path, columns, sheet)
    return read_table(path, columns) if reader is read_table else reader(path)


_ROW_FILES = READERS.keys() - {".txt", ".md"}


def read_class_folders(folder: Path, splits: Sequence[str], *, needs_split: bool = False) -> list[dict[str, str]]:
    """Read images labelled by their subfolder, which may be inside one of `splits`. Other folders give no rows."""
    inner = (folder / split for split in splits if any((folder / split).glob("*/*")))
    root = next(inner, folder)
    classes = {path.parent for path in root.glob("*/*") if path.suffix.lower() in _IMAGE_SUFFIXES}
    # One folder of images beside a file of rows holds the images that those rows name.
    has_rows = len(classes) == 1 and any(file_type(path) in _ROW_FILES for path in root.iterdir())
    if not classes or has_rows or any(root.glob("metadata.*")):
        return []
    if needs_split and root == folder:
        raise DataError(f"{folder} has no split {splits[0]!r}, which would be a folder of classes. Remove `split`.")
    # Skip hidden files and macOS's resource forks.
    files = [path for path in sorted(root.rglob("*")) if path.is_file() and not _is_hidden(path.relative_to(root))]
    images = [path for path in files if path.suffix.lower() in _IMAGE_SUFFIXES]
    if loose := [path for path in images if path.parent == root]:
        raise DataError(f"{loose[0]} lies in no class's folder. Move it into one.")
    if others := sorted({*files} - {*images}):
        notice_once(f"{root} has {counted(len(others), 'other file')}, such as {others[0].name}. Only images are read.")
    return [{"image": str(path.resolve()), "label": path.relative_to(root).parts[0]} for path in images]


def _is_hidden(path: Path) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in path.parts)
