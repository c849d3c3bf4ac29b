"""Opening a source of rows: files, globs, folders, hub datasets or Python objects."""

import glob
import hashlib
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from elm.config.schema.data import SourceConfig
from elm.data.labels import with_class_names
from elm.data.rows import PromptStyle, Row, is_tokenized
from elm.data.sources.files import WORKBOOKS, from_arrow, read_class_folders, read_file
from elm.data.sources.hub import files_of_split, first_rows, is_on_hub, load_dataset, undecoded
from elm.data.sources.text import Located, file_type
from elm.errors import ConfigError, DataError
from elm.files import checksum, expand_home

if TYPE_CHECKING:
    from pandas import DataFrame

Rows = Iterable[Mapping[str, Any]]

SPLITS = {"train": ("train",), "eval": ("validation", "test"), "calibration": ("train",)}


def as_rows(name: str, given: object) -> Iterable[Any]:
    """Return rows that can be iterated several times: once for the cache key, and once to fill the cache."""
    if "pandas" in sys.modules and isinstance(given, sys.modules["pandas"].DataFrame):
        return _FrameRows(_checked_frame(name, given))
    is_indexable = hasattr(given, "__len__") and hasattr(given, "__getitem__")
    if isinstance(given, str | bytes | Mapping) or not (is_indexable or isinstance(given, Iterable)):
        raise DataError(
            f"{name} must be a list of rows, a datasets.Dataset, a DataFrame or an object with __len__ and "
            f"__getitem__, but is a {type(given).__name__}."
        )
    if not isinstance(given, Iterable):
        return _IndexedRows(given)
    return list(given) if iter(given) is given else given


def with_listed_ids(row: object, columns: Mapping[str, str]) -> Any:
    """Convert arrays and tensors of ids to lists. Their `repr` omits most ids, so it cannot serve in a digest."""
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
    frame: "DataFrame"

    def __len__(self) -> int:
        return len(self.frame)

    def __iter__(self) -> Iterator[Row]:
        names = list(self.frame.columns)
        rows = self.frame.itertuples(index=False, name=None)
        for cells, missing in zip(rows, self.frame.isna().to_numpy(), strict=True):
            row = zip(names, cells, missing, strict=True)
            yield from_arrow({name: None if is_missing else _plain_cell(cell) for name, cell, is_missing in row})


def _checked_frame(name: str, frame: "DataFrame") -> "DataFrame":
    """A named index was once a column, so it becomes one again."""
    if levels := [level for level in frame.index.names if level is not None and level not in frame.columns]:
        frame = frame.reset_index(levels)
    if len(twice := frame.columns[frame.columns.duplicated()]):
        raise DataError(f"{name} has two columns named {twice[0]!r:.60}. Rename one.")
    return frame


def _plain_cell(cell: Any) -> object:
    """pandas holds Parquet's lists as arrays. An array of floats may be audio, so it is not converted."""
    if isinstance(cell, np.generic) or (isinstance(cell, np.ndarray) and cell.ndim == 1 and cell.dtype.kind != "f"):
        cell = cell.tolist()
    if isinstance(cell, dict):
        return {key: _plain_cell(item) for key, item in cell.items()}
    is_nested = isinstance(cell, list) and cell and not isinstance(cell[0], int | float)
    return [_plain_cell(item) for item in cell] if is_nested else cell


class Place(str):
    """A row's file and line, for messages. Media paths are relative to its `folder`."""

    folder: Path


@dataclass(frozen=True)
class RowSource:
    name: str
    rows: Callable[[], Located]
    digest: str
    """Digest of the content alone, so that a moved or touched file is the same source."""
    columns: Mapping[str, str]
    weight: float | None = None
    classes: Mapping[str, Sequence[str]] | None = None
    """The class names of each `ClassLabel` column. The digest covers only their numbers."""
    media_key: Callable[[], Any] = list
    """Returns the cache key of the rows' images and audio: their base folders, or a digest of those in memory."""
    style: PromptStyle = field(default_factory=PromptStyle)
    size: int | None = None
    """The number of rows, if it is known without reading them."""


def key_of(purpose: str) -> str:
    return "quantization.calibration.data" if purpose == "calibration" else f"data.{purpose}"


def open_source(
    config: SourceConfig, columns: Mapping[str, str], purpose: str, cells_as_text: bool = True
) -> RowSource:
    """`purpose` is a key of `SPLITS`."""
    return replace(_open(config, config.columns or columns, purpose, cells_as_text), style=PromptStyle.of(config))


def _open(config: SourceConfig, columns: Mapping[str, str], purpose: str, cells_as_text: bool) -> RowSource:
    key, splits = key_of(purpose), (config.split,) if config.split else SPLITS[purpose]
    files = _find_files(config.path, key)
    if config.revision and not is_on_hub(config.path):
        raise ConfigError(f"gives {config.path} a revision, which only a hub dataset has.", key)
    sheet = config.name if files and all(file_type(file) in WORKBOOKS for file in files) else None
    if files and ((config.name and not sheet) or config.split):
        raise ConfigError(f"gives {config.path} a name or split, which only a hub dataset has.", key)
    if not files and (source := _open_class_folders(config, columns, purpose)):
        return source
    if not (files := files or files_of_split(config, splits, key)):
        dataset = load_dataset(config, splits, key, cells_as_text)
        rows = first_rows(dataset, config) if config.num_rows else dataset
        return memory_source(config.path, rows, columns, config.weight, getattr(dataset, "features", None))

    def read() -> Located:
        return islice(chain.from_iterable(_with_folder(file, columns, sheet) for file in files), config.num_rows)

    digest = _digest([config.num_rows, *map(_file_digest, files), *filter(None, [sheet])])
    folders = [str(file.parent.resolve()) for file in files]
    return RowSource(config.path, read, digest, columns, config.weight, media_key=lambda: folders)


def _open_class_folders(config: SourceConfig, columns: Mapping[str, str], purpose: str) -> RowSource | None:
    splits = (config.split,) if config.split else (*SPLITS[purpose], *(("val", "valid") if purpose == "eval" else ()))
    if not (images := read_class_folders(expand_home(config.path), splits, needs_split=bool(config.split))):
        return None
    # The first rows would all be of one class.
    if config.num_rows or config.name:
        raise ConfigError(f"gives {config.path} num_rows or a name, which a folder of classes lacks.", key_of(purpose))
    # Paths stay out of the digest, so that a moved folder is the same source. The store hashes the images.
    digest = _digest(row["label"] for row in images)
    return replace(memory_source(config.path, images, columns, config.weight), digest=digest)


def _with_folder(file: Path, columns: Mapping[str, str], sheet: str | None) -> Located:
    for text, row in read_file(file, columns.values(), sheet):
        place = Place(text)
        place.folder = file.parent
        yield place, row


def memory_source(
    name: str, rows: Rows, columns: Mapping[str, str], weight: float | None = None, features: Any = None
) -> RowSource:
    """`features` are those of the dataset that `rows` were taken from."""
    rows = as_rows(name, rows)
    # An object of the user's own may have `features` that mean something else.
    is_arrow = isinstance(getattr(rows, "features", ()), Mapping | None)
    features = (getattr(rows, "features", None) if is_arrow else features) or {}
    items = {column: getattr(feature, "feature", feature) for column, feature in features.items()}
    classes = {column: feature.names for column, feature in items.items() if hasattr(feature, "int2str")}

    def plain() -> Iterator[Any]:
        return (with_listed_ids(from_arrow(row) if is_arrow else row, columns) for row in undecoded(rows))

    def read() -> Located:
        for number, row in enumerate(plain(), 1):
            yield f"{name}, row {number}", with_class_names(row, classes) if classes else row

    size = len(rows) if isinstance(rows, Sized) else None
    digest = _digest(plain())
    return RowSource(name, read, digest, columns, weight, classes, lambda: _digest(plain(), _with_content), size=size)


def _digest(values: Iterable[object], plain: Callable[[Any], Any] | None = None) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(json.dumps(value, default=plain or _plain).encode())
    return digest.hexdigest()


def _with_content(value: object) -> object:
    """The `repr` of an image or a long array does not show what it holds."""
    return checksum(value.tobytes()) if hasattr(value, "tobytes") else _plain(value)


def _plain(value: object) -> object:
    """An object's `repr` may hold its address, which would change the fingerprint in each process."""
    return dict(value) if isinstance(value, Mapping) else re.sub(r" at 0x\w+", "", repr(value))


def _file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return file_type(path) + hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from error


def _find_files(name: str, key: str) -> list[Path]:
    """Return no files for a folder or a hub id, which the `datasets` library reads."""
    path = expand_home(name)
    if path.exists():
        return [] if path.is_dir() else [path]
    hint = f"Set {key} to a file in the working directory or beside the config, or to an absolute path."
    if re.search(r"[*?[]", name):
        matches = map(Path, sorted(glob.glob(str(path), recursive=True)))  # noqa: PTH207
        if files := [match for match in matches if match.is_file() and not _is_lock(match)]:
            return files
        raise DataError(f"No file matches {name}. {hint}")
    if not is_on_hub(name):
        raise DataError(f"{name} does not exist. {hint}")
    return []


def _is_lock(path: Path) -> bool:
    """Excel keeps a lock file beside each open workbook."""
    return path.name.startswith("~$") and file_type(path) in WORKBOOKS
