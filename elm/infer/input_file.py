"""The rows of `elm generate --input`, with their fields named as training names them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from elm.config.schema.data import DataConfig
from elm.data.readers import read_file
from elm.data.rows import Row, TrackedRow, name_fields, refuse_media
from elm.errors import DataError, RequestError

T = TypeVar("T")


@dataclass(frozen=True)
class InputFile(Generic[T]):
    size: int
    rows: Iterator[tuple[Mapping[str, Any], T]]
    """Each as it was written, with what it asks for."""


def read_input_file(path: Path, data: DataConfig, read: Callable[[Row], T], media: Sequence[str] = ()) -> InputFile[T]:
    """Every row is checked now, and read again when its turn comes. `media` are the fields of those it reads."""
    columns = _columns(data)

    def rows() -> Iterator[tuple[Mapping[str, Any], T]]:
        for place, row in read_file(path):
            try:
                yield row, read(_fields(row, columns, path.parent, media))
            except (DataError, RequestError) as error:
                raise DataError(f"{place}: {error}") from error

    if not (size := sum(1 for _ in rows())):
        raise DataError(f"{path} has no rows.")
    return InputFile(size, rows())


def _columns(data: DataConfig) -> Mapping[str, str]:
    """`data.columns`, or else those of the first source that has its own."""
    sources = data.train if isinstance(data.train, tuple) else (data.train,)
    return data.columns or next(filter(None, (getattr(source, "columns", None) for source in sources)), {})


def _fields(row: Any, columns: Mapping[str, str], folder: Path, media: Sequence[str]) -> Row:
    """A file of questions lacks the training data's column of answers, so only the columns that it has are mapped."""
    names = {str(name).strip().lower() for name in row} if isinstance(row, Mapping) else set()
    present = {field: column for field, column in columns.items() if column.strip().lower() in names}
    fields = TrackedRow({field: value for field, value in name_fields(row, present).items() if value != ""}, (), {})
    fields.folder = folder
    if media:  # For a model of text, such a column is only copied to the output.
        refuse_media(fields, media, has_columns=bool(present))
    return fields
