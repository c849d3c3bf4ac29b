"""Read a file of inputs, and write rows of results in the format that the output's suffix names."""

import csv
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from elm.config.schema.data import DataConfig
from elm.console import notice
from elm.data.rows import Row, TrackedRow, name_fields, refuse_media
from elm.data.sources.files import read_file
from elm.errors import DataError, RequestError
from elm.outputs import file_output

Rows = Callable[[], Iterator[dict[str, Any]]]
TABLES = (".csv", ".tsv", ".parquet")
_as_json = partial(json.dumps, ensure_ascii=False, default=str)
T = TypeVar("T")


def require_new_file(output: Path) -> None:
    for path in (output, _lines_of(output)):
        if path.exists():
            raise DataError(f"{path} already exists. Choose another --output, or remove it.")
    if not output.parent.is_dir():
        raise DataError(f"{output.parent} is not a folder. Make it, or choose another --output.")
    if output.suffix.lower() not in (*_CONVERTERS, ".jsonl", ".ndjson"):
        notice(f"{output} will hold JSON Lines. The suffixes {', '.join(_CONVERTERS)} choose other formats.")


@contextmanager
def answer_file(output: Path) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yield a function that writes one row. `output` appears when all are written.

    Until then they go to JSON Lines beside it as they come, so a run that fails or is killed keeps them.
    """
    lines = _lines_of(output)
    with file_output(output) as draft:
        with lines.open("x", encoding="utf-8", errors="backslashreplace", newline="\n", buffering=1) as file:
            try:
                yield lambda row: print(_as_json(row), file=file)
            except BaseException:
                if file.tell():
                    notice(f"The rows so far are in {lines}.")
                else:
                    lines.unlink()
                raise
        _CONVERTERS.get(output.suffix.lower(), _write_lines)(partial(_read, lines), draft)
    lines.unlink()


def _lines_of(output: Path) -> Path:
    return output.with_name(f"{output.name}.partial.jsonl")


def _read(lines: Path) -> Iterator[dict[str, Any]]:
    with lines.open("rb") as file:
        yield from map(json.loads, file)


def _columns(rows: Rows) -> list[str]:
    return list(dict.fromkeys(name for row in rows() for name in row))


def _cell(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else _as_json(value)


def _write_lines(rows: Rows, path: Path) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        file.writelines(f"{_as_json(row)}\n" for row in rows())


def _write_json(rows: Rows, path: Path) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.write("[")
        file.writelines(f"{',' if index else ''}\n{_as_json(row)}" for index, row in enumerate(rows()))
        file.write("\n]\n")


def _write_table(rows: Rows, path: Path, delimiter: str) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.DictWriter(file, _columns(rows), delimiter=delimiter)
        writer.writeheader()
        writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows())


def _write_parquet(rows: Rows, path: Path) -> None:
    import pyarrow
    import pyarrow.parquet

    def column(values: list[Any]) -> Any:
        """A column that fits no Parquet type becomes text, as in a CSV."""
        try:
            array = pyarrow.array(values)
            pyarrow.parquet.write_table(pyarrow.table([array[:0]], ["probe"]), pyarrow.BufferOutputStream())
        except (pyarrow.ArrowException, OverflowError, UnicodeEncodeError):
            # JSON can hold half a surrogate pair, which UTF-8 cannot.
            cells = (cell and cell.encode(errors="backslashreplace").decode() for cell in map(_cell, values))
            return pyarrow.array(cells, pyarrow.string())
        return array

    every = list(rows())
    table = pyarrow.table({name: column([row.get(name) for row in every]) for name in _columns(rows)})
    pyarrow.parquet.write_table(table, path)


_CONVERTERS: dict[str, Callable[[Rows, Path], None]] = {
    ".json": _write_json,
    ".csv": partial(_write_table, delimiter=","),
    ".tsv": partial(_write_table, delimiter="\t"),
    ".parquet": _write_parquet,
}


@dataclass(frozen=True)
class InputFile(Generic[T]):
    size: int
    rows: Iterator[tuple[Mapping[str, Any], T]]
    """Each row as it was written, with the result of parsing it."""


def read_input_file(path: Path, data: DataConfig, read: Callable[[Row], T], media: Sequence[str] = ()) -> InputFile[T]:
    """Check every row now, and read it again when it is used. `media` are the media fields that the model reads."""
    columns = _input_columns(data)

    def rows() -> Iterator[tuple[Mapping[str, Any], T]]:
        for place, row in read_file(path):
            try:
                yield row, read(_fields(row, columns, path.parent, media))
            except (DataError, RequestError) as error:
                raise DataError(f"{place}: {error}") from error

    if not (size := sum(1 for _ in rows())):
        raise DataError(f"{path} has no rows.")
    return InputFile(size, rows())


def _input_columns(data: DataConfig) -> Mapping[str, str]:
    """Return `data.columns`, or else the columns of the first source that sets them."""
    sources = data.train if isinstance(data.train, tuple) else (data.train,)
    return data.columns or next(filter(None, (getattr(source, "columns", None) for source in sources)), {})


def _fields(row: Any, columns: Mapping[str, str], folder: Path, media: Sequence[str]) -> Row:
    """A file of questions lacks the training data's column of answers, so only the columns that it has are mapped."""
    names = {str(name).strip().lower() for name in row} if isinstance(row, Mapping) else set()
    present = {field: column for field, column in columns.items() if column.strip().lower() in names}
    fields = TrackedRow({field: value for field, value in name_fields(row, present).items() if value != ""}, (), {})
    fields.folder = folder
    if media:  # A text model only copies such a column to the output.
        refuse_media(fields, media, has_columns=bool(present))
    return fields
