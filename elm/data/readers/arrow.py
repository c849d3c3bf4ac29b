"""Parquet, and other rows that have been through Arrow."""

from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from elm.data.readers.text import Located
from elm.errors import DataError


def read_parquet(path: Path) -> Located:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            rows = chain.from_iterable(batch.to_pylist() for batch in file.iter_batches(batch_size=128))
            for number, row in enumerate(rows, 1):
                yield f"{path}, row {number}", from_arrow(row)
    except (pyarrow.ArrowException, OSError) as error:
        raise DataError(f"{path} cannot be read as Parquet: {error}") from error


def from_arrow(row: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _without_nulls(value) for key, value in row.items()}


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all its neighbours, as nulls. This takes them out again."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
