"""Rows from Python objects: lists, data sets, DataFrames, and anything with a length and an index."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from elm.data.sources.arrow import from_arrow
from elm.data.tokenized import is_tokenized
from elm.errors import DataError


def as_rows(name: str, given: Any) -> Iterable[Any]:
    """Rows that can be read several times: to find the cache, and to fill it."""
    if "pandas" in sys.modules and isinstance(given, sys.modules["pandas"].DataFrame):
        return _FrameRows(_checked_frame(name, given))
    is_indexable = hasattr(given, "__len__") and hasattr(given, "__getitem__")
    if isinstance(given, str | bytes | Mapping) or not (is_indexable or isinstance(given, Iterable)):
        raise DataError(
            f"{name} must be a list of rows, a datasets.Dataset, a DataFrame or an object with __len__ and "
            f"__getitem__, and is a {type(given).__name__}."
        )
    if not isinstance(given, Iterable):
        return _IndexedRows(given)
    return list(given) if iter(given) is given else given


def with_listed_ids(row: Any, columns: Mapping[str, str]) -> Any:
    """Arrays and tensors of ids become lists. Their `repr` leaves most ids out, and so cannot stand in a digest."""
    if not isinstance(row, Mapping) or not is_tokenized({str(key).strip().lower() for key in row}, columns):
        return row
    return {key: value.tolist() if hasattr(value, "tolist") else value for key, value in row.items()}


@dataclass(frozen=True)
class _IndexedRows:
    """Python would iterate until an IndexError, which such an object need never raise."""

    items: Any

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Any]:
        return (self.items[index] for index in range(len(self.items)))


@dataclass(frozen=True)
class _FrameRows:
    frame: Any

    def __len__(self) -> int:
        return len(self.frame)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        names = list(self.frame.columns)
        rows = self.frame.itertuples(index=False, name=None)
        for cells, missing in zip(rows, self.frame.isna().to_numpy(), strict=True):
            row = zip(names, cells, missing, strict=True)
            yield from_arrow({name: None if is_missing else _plain(cell) for name, cell, is_missing in row})


def _checked_frame(name: str, frame: Any) -> Any:
    """An index that has a name of its own was a column once."""
    if levels := [level for level in frame.index.names if level is not None and level not in frame.columns]:
        frame = frame.reset_index(levels)
    if len(twice := frame.columns[frame.columns.duplicated()]):
        raise DataError(f"{name} has two columns named {twice[0]!r:.60}. Rename one.")
    return frame


def _plain(cell: Any) -> Any:
    """pandas holds the lists of a Parquet file as arrays. An array of floats may be a sound, and stays."""
    if isinstance(cell, np.generic) or (isinstance(cell, np.ndarray) and cell.ndim == 1 and cell.dtype.kind != "f"):
        cell = cell.tolist()
    if isinstance(cell, dict):
        return {key: _plain(item) for key, item in cell.items()}
    is_nested = isinstance(cell, list) and cell and not isinstance(cell[0], int | float)
    return [_plain(item) for item in cell] if is_nested else cell
