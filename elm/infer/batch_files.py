"""Read a file of inputs, and write rows of results in the format that the output's suffix names."""

import csv
import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from elm.config.schema.data import DataConfig
from elm.console import counted, notice, showing_progress
from elm.data.rows import TrackedRow, present_fields, refuse_media
from elm.data.sources.files import read_file
from elm.data.sources.text import as_plain_cell
from elm.errors import DataError, RequestError
from elm.files import checksums

Rows = Callable[[], Iterator[dict[str, Any]]]
TABLES = (".csv", ".tsv", ".parquet")
as_json = partial(json.dumps, ensure_ascii=False, default=str)
_GROUP_ROWS = 1000
T = TypeVar("T")


def require_new_file(output: Path) -> None:
    if output.exists():
        raise DataError(f"{output} already exists. Choose another --output, or remove it.")
    if not output.parent.is_dir():
        raise DataError(f"{output.parent} is not a folder. Make it, or choose another --output.")
    if output.suffix.lower() not in (*_CONVERTERS, ".jsonl", ".ndjson"):
        notice(f"{output} will hold JSON Lines. The suffixes {', '.join(_CONVERTERS)} choose other formats.")


def write_rows(rows: Rows, path: Path) -> None:
    """Write the rows without holding them in memory. Some formats call `rows` more than once."""
    _CONVERTERS.get(path.suffix.lower(), _write_lines)(rows, path)


def _columns(rows: Rows) -> list[str]:
    return list(dict.fromkeys(name for row in rows() for name in row))


def _cell(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else as_json(value)


def _write_lines(rows: Rows, path: Path) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        file.writelines(f"{as_json(row)}\n" for row in rows())


def _write_json(rows: Rows, path: Path) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.write("[")
        file.writelines(f"{',' if index else ''}\n{as_json(row)}" for index, row in enumerate(rows()))
        file.write("\n]\n")


def _write_table(rows: Rows, path: Path, delimiter: str) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.DictWriter(file, _columns(rows), delimiter=delimiter)
        writer.writerow({name: as_plain_cell(name) for name in writer.fieldnames})
        writer.writerows({name: as_plain_cell(_cell(value) or "") for name, value in row.items()} for row in rows())


def _write_parquet(rows: Rows, path: Path) -> None:
    """A column that fits no Parquet type becomes text, as in a CSV. Only all its values together show that."""
    import pyarrow
    import pyarrow.parquet

    unfit = (pyarrow.ArrowException, OverflowError, UnicodeEncodeError)
    schemas, texts = {name: pyarrow.schema([(name, pyarrow.null())]) for name in _columns(rows)}, set()

    def groups() -> Iterator[dict[str, list[Any]]]:
        rest = rows()
        while group := list(islice(rest, _GROUP_ROWS)):
            yield {name: [row.get(name) for row in group] for name in schemas}

    def array(name: str, values: list[Any]) -> Any:
        if name not in texts:
            return pyarrow.array(values, schemas[name].types[0])
        # JSON can hold half a surrogate pair, which UTF-8 cannot.
        cells = (cell and cell.encode(errors="backslashreplace").decode() for cell in map(_cell, values))
        return pyarrow.array(cells, pyarrow.string())

    def widen(name: str, values: list[Any]) -> None:
        found = pyarrow.schema([(name, pyarrow.array(values).type)])
        schemas[name] = pyarrow.unify_schemas([schemas[name], found], promote_options="permissive")

    def probe(name: str, values: list[Any]) -> None:
        pyarrow.parquet.write_table(pyarrow.table([array(name, values)[:0]], [name]), pyarrow.BufferOutputStream())

    for check in (widen, probe):
        for name, values in (column for group in groups() for column in group.items() if column[0] not in texts):
            try:
                check(name, values)
            except unfit:
                texts.add(name)
    schema = pyarrow.schema([(name, array(name, []).type) for name in schemas])
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for group in groups():
            writer.write_table(pyarrow.table([array(*column) for column in group.items()], schema=schema))


_CONVERTERS: dict[str, Callable[[Rows, Path], None]] = {
    ".json": _write_json,
    ".csv": partial(_write_table, delimiter=","),
    ".tsv": partial(_write_table, delimiter="\t"),
    ".parquet": _write_parquet,
}


class InputRow(NamedTuple):
    number: int
    """Its position in the file, from 0."""
    written: Mapping[str, Any]
    fields: TrackedRow


@dataclass(frozen=True)
class InputFile(Generic[T]):
    path: Path
    columns: Mapping[str, str]
    parse: Callable[[InputRow], T]
    media: Sequence[str]
    """The media fields that the model reads."""
    size: int

    def read(self, start: int = 0) -> Iterator[T]:
        for number, (place, row) in islice(enumerate(read_file(self.path, self.columns.values())), start, self.size):
            try:
                fields = present_fields(row, self.columns, self.path.parent)
                if self.media:  # A text model only copies such a column to the output.
                    refuse_media(fields, self.media, has_columns=bool(fields.renamed))
                yield self.parse(InputRow(number, row, fields))
            except (DataError, RequestError) as error:
                raise DataError(f"{place}: {error}") from error

    def checksum(self) -> str:
        return checksums(self.path.parent, [self.path.name])[self.path.name]


def read_input_file(
    path: Path,
    columns: Mapping[str, str],
    parse: Callable[[InputRow], T],
    media: Sequence[str] = (),
    limit: int | None = None,
) -> InputFile[T]:
    """Check every row now. Each is read again when it is used."""
    file, size = InputFile(path, columns, parse, media, limit or sys.maxsize), 0
    with showing_progress(lambda: f"Checking {path.name}: {counted(size, 'row')}") as advance:
        for _ in file.read():
            size += 1
            advance()
    if not size:
        raise DataError(f"{path} has no rows.")
    return replace(file, size=size)


def input_columns(data: DataConfig) -> Mapping[str, str]:
    """Return `data.columns`, or else the columns of the first source that sets them."""
    sources = data.train if isinstance(data.train, tuple) else (data.train,)
    return data.columns or next(filter(None, (getattr(source, "columns", None) for source in sources)), {})
