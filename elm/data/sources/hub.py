"""Hub data sets and data set folders, through the `datasets` library.

The first of `splits` that a data set has is read. `key` is the config key that errors name.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from elm.config.schema.data import SourceConfig
from elm.data.sources.arrow import from_arrow
from elm.data.sources.files import READERS
from elm.data.sources.text import file_type
from elm.errors import ConfigError, DataError
from elm.files import expand_home


def files_of_split(config: SourceConfig, splits: Sequence[str], key: str) -> list[Path]:
    """The library knows which files of a folder make a split. It would read the cell `007` as 7, so elm reads them."""
    import datasets

    folder = expand_home(config.path)
    if not folder.is_dir() or _is_saved(folder):
        return []
    with _named_faults(config):
        by_split = datasets.load_dataset_builder(str(folder), config.name).config.data_files
    files = [Path(name) for name in _choose_split(by_split, config, splits, key)]
    return files if all(file_type(file) in READERS for file in files) else []


def load_dataset(config: SourceConfig, splits: Sequence[str], key: str, cells_as_text: bool) -> Any:
    import datasets

    dataset = _load(config, splits, key)
    is_csv = getattr(getattr(dataset, "info", None), "builder_name", None) == "csv"
    if not (cells_as_text and is_csv) or _is_saved(expand_home(config.path)):
        return dataset
    # The library has guessed each column's type, so `007` is 7 and `None` is missing. A card's classes are no guess.
    with _named_faults(config):
        guessed = dataset.features or dict.fromkeys(next(iter(dataset), ()))
    text = datasets.Value("string")
    features = {name: text if isinstance(kind, datasets.Value | None) else kind for name, kind in guessed.items()}
    return _load(config, splits, key, features=datasets.Features(features), keep_default_na=False, na_values=[""])


def _load(config: SourceConfig, splits: Sequence[str], key: str, **options: Any) -> Any:
    import datasets

    folder = expand_home(config.path)
    with _named_faults(config):
        if saved := _is_saved(folder):
            loaded = datasets.load_from_disk(str(folder))
        else:
            # The first rows of a large data set are read without downloading the rest.
            options |= {"streaming": True} if config.num_rows else {}
            options |= {"revision": config.revision} if config.revision else {}
            loaded = datasets.load_dataset(str(folder), config.name, split=config.split, **options)
    if isinstance(loaded, datasets.DatasetDict | datasets.IterableDatasetDict):
        return _choose_split(loaded, config, splits, key)
    if saved and (config.name or config.split):
        raise ConfigError(f"gives {config.path} a name or split, and it has none.", key)
    return loaded


def first_rows(dataset: Any, config: SourceConfig) -> list[dict[str, Any]]:
    # The library needs PyTorch to decode audio. It does decode streamed images, which may be URLs that elm cannot read.
    rows = undecoded(dataset) if _has_feature(dataset, "Audio") else dataset
    with _named_faults(config):
        return [from_arrow(row) for row in islice(rows, config.num_rows)]


def undecoded(rows: Any) -> Iterable[Mapping[str, Any]]:
    """The library would decode each image and sound, which elm does only when a batch needs them."""
    if not _has_feature(rows, "Image|Audio|Video"):
        return rows
    return (row for table in rows.with_format("arrow").iter(batch_size=16) for row in table.to_pylist())


def _has_feature(rows: Any, pattern: str) -> bool:
    return bool(re.search(rf"\b({pattern})\(", repr(getattr(rows, "features", None))))


def _is_saved(folder: Path) -> bool:
    return (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file()


def _choose_split(by_split: Mapping[Any, Any], config: SourceConfig, splits: Sequence[str], key: str) -> Any:
    for split in splits:
        if split in by_split:
            return by_split[split]
    raise ConfigError(f"needs a split of {config.path}. It has {', '.join(map(str, by_split))}.", key)


@contextmanager
def _named_faults(config: SourceConfig) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The library has no base class for its faults.
        raise DataError(f"{config.path} is not a file, and cannot be loaded as a data set: {error}") from error
