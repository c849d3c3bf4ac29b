"""Where rows come from: files, globs, hub data sets, or memory."""

import glob
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from elm.config.schema.data import SourceConfig, Sources
from elm.data.labels import with_class_names
from elm.data.prompt_style import PromptStyle
from elm.data.sources.arrow import from_arrow
from elm.data.sources.files import READERS, WORKBOOKS, read_class_folders, read_file
from elm.data.sources.hub import files_of_split, first_rows, load_dataset, undecoded
from elm.data.sources.objects import as_rows, with_listed_ids
from elm.data.sources.text import Located, file_type
from elm.errors import ConfigError, DataError
from elm.files import expand_home

Rows = Iterable[Mapping[str, Any]]

SPLITS = {"train": ("train",), "eval": ("validation", "test"), "calibration": ("train",)}


class Place(str):
    """A row's file and line, for messages. Media paths are relative to its `folder`."""

    folder: Path


@dataclass(frozen=True)
class RowSource:
    name: str
    rows: Callable[[], Located]
    digest: str
    """Of the content alone, so that a moved or touched file is the same source."""
    columns: Mapping[str, str]
    weight: float | None = None
    classes: Mapping[str, Sequence[str]] | None = None
    """The names of each `ClassLabel` column, where the digest is of their numbers."""
    media_key: Callable[[], Any] = list
    """The cache key of the rows' images and sounds: their base folders, or a digest of those in memory."""
    style: PromptStyle = field(default_factory=PromptStyle)
    size: int | None = None
    """The count of rows, where it is known without reading them."""


def key_of(purpose: str) -> str:
    return "quantization.calibration.data" if purpose == "calibration" else f"data.{purpose}"


def source_configs(entries: Sources | float | None) -> list[SourceConfig]:
    if entries is None or isinstance(entries, float):
        return []
    listed = entries if isinstance(entries, tuple) else (entries,)
    return [SourceConfig(path=entry) if isinstance(entry, str) else entry for entry in listed]


def is_on_hub(name: str) -> bool:
    path = expand_home(name)
    return not path.exists() and file_type(path) not in READERS and bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name))


def open_source(
    config: SourceConfig, columns: Mapping[str, str], purpose: str, cells_as_text: bool = True
) -> RowSource:
    """`purpose` is one of `SPLITS`."""
    return replace(_open(config, config.columns or columns, purpose, cells_as_text), style=PromptStyle.of(config))


def _open(config: SourceConfig, columns: Mapping[str, str], purpose: str, cells_as_text: bool) -> RowSource:
    key, splits = key_of(purpose), (config.split,) if config.split else SPLITS[purpose]
    files = _find_files(config.path, key)
    if config.revision and not is_on_hub(config.path):
        raise ConfigError(f"gives {config.path} a revision, which only a hub data set has.", key)
    sheet = config.name if files and all(file_type(file) in WORKBOOKS for file in files) else None
    if files and ((config.name and not sheet) or config.split):
        raise ConfigError(f"gives {config.path} a name or split, which only a hub data set has.", key)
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
    """`features` are those of the data set that `rows` were taken from."""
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


def _digest(values: Iterable[Any], plain: Callable[[Any], Any] | None = None) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(json.dumps(value, default=plain or _plain).encode())
    return digest.hexdigest()


def _with_content(value: Any) -> Any:
    """The `repr` of an image or a long array does not show what it holds."""
    return hashlib.sha256(value.tobytes()).hexdigest() if hasattr(value, "tobytes") else _plain(value)


def _plain(value: Any) -> Any:
    """An object's `repr` may hold its address, which would change the fingerprint in each process."""
    return dict(value) if isinstance(value, Mapping) else re.sub(r" at 0x\w+", "", repr(value))


def _file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return file_type(path) + hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from error


def _find_files(name: str, key: str) -> list[Path]:
    """No files means a data set for the `datasets` library: a folder or a hub id."""
    path = expand_home(name)
    if path.exists():
        return [] if path.is_dir() else [path]
    mend = f"Set {key} to a file in the working directory or beside the config, or to a whole path."
    if re.search(r"[*?[]", name):
        matches = map(Path, sorted(glob.glob(str(path), recursive=True)))  # noqa: PTH207
        if files := [match for match in matches if match.is_file() and not _is_lock(match)]:
            return files
        raise DataError(f"No file matches {name}. {mend}")
    if not is_on_hub(name):
        raise DataError(f"{name} does not exist. {mend}")
    return []


def _is_lock(path: Path) -> bool:
    """Excel keeps one beside each workbook that is open."""
    return path.name.startswith("~$") and file_type(path) in WORKBOOKS
