"""Parquet, and other rows that have been through Arrow."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from elm.data.labels import with_class_names
from elm.data.sources.text import MAX_ROW_CHARACTERS, TOO_LARGE, Located
from elm.errors import DataError

_BATCH_ROWS, _BATCH_BYTES = 128, 1 << 28
_MAX_ROW_BYTES = 4 * MAX_ROW_CHARACTERS  # UTF-8 has up to four bytes for a character.


def read_parquet(path: Path) -> Located:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            classes, number = _class_names(file.schema_arrow.metadata or {}), 0
            for index in range(file.num_row_groups):
                group = file.metadata.row_group(index)
                if group.total_byte_size > _MAX_ROW_BYTES * max(1, group.num_rows):
                    raise DataError(f"{path}, from row {number + 1}: {TOO_LARGE}")
                # A cell is stored once however often it is repeated, so each row may be as large as its group.
                size = min(_BATCH_ROWS, max(1, _BATCH_BYTES // max(1, group.total_byte_size)))
                for batch in file.iter_batches(batch_size=size, row_groups=[index]):
                    is_large = batch.nbytes > MAX_ROW_CHARACTERS
                    parts = (batch.slice(at, 1) for at in range(len(batch))) if is_large else [batch]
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
    items = {column: each.get("feature", each) for column, each in features.items() if isinstance(each, dict)}
    return {
        column: feature["names"]
        for column, feature in items.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and "names" in feature
    }


def _characters(value: Any) -> int:
    if isinstance(value, Mapping | list):
        return sum(map(_characters, value.values() if isinstance(value, Mapping) else value))
    return len(value) if isinstance(value, str | bytes) else 1


def from_arrow(row: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _without_nulls(value) for key, value in row.items()}


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all its neighbours, as nulls. This takes them out again."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
