"""Hub datasets and dataset folders, read through the `datasets` library, and the commits that runs pin them to.

The first of `splits` that a dataset has is read. `key` is the config key that errors name.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from elm.config.schema.data import DataConfig, SourceConfig, Sources
from elm.console import warn
from elm.data.rows import Row
from elm.data.sources.files import READERS, from_arrow
from elm.data.sources.text import file_type
from elm.errors import ConfigError, DataError
from elm.files import expand_home

if TYPE_CHECKING:
    from datasets import Dataset


def source_configs(entries: Sources | float | None) -> list[SourceConfig]:
    if entries is None or isinstance(entries, float):
        return []
    listed = entries if isinstance(entries, tuple) else (entries,)
    return [SourceConfig(path=entry) if isinstance(entry, str) else entry for entry in listed]


def is_on_hub(name: str) -> bool:
    path = expand_home(name)
    return not path.exists() and file_type(path) not in READERS and bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name))


def files_of_split(config: SourceConfig, splits: Sequence[str], key: str) -> list[Path]:
    """Return the files of a folder's split. elm reads them itself, since `datasets` would read the cell `007` as 7."""
    import datasets

    folder = expand_home(config.path)
    if not folder.is_dir() or _is_saved(folder):
        return []
    with _dataset_errors(config):
        by_split = datasets.load_dataset_builder(str(folder), config.name).config.data_files
    files = [Path(name) for name in _choose_split(by_split, config, splits, key)]
    return files if all(file_type(file) in READERS for file in files) else []


def load_dataset(config: SourceConfig, splits: Sequence[str], key: str, cells_as_text: bool) -> "Dataset":
    import datasets

    dataset = _load(config, splits, key)
    is_csv = getattr(getattr(dataset, "info", None), "builder_name", None) == "csv"
    if not (cells_as_text and is_csv) or _is_saved(expand_home(config.path)):
        return dataset
    # The library has guessed each column's type, so `007` is 7 and `None` is missing. A card's classes are no guess.
    with _dataset_errors(config):
        guessed = dataset.features or dict.fromkeys(next(iter(dataset), ()))
    text = datasets.Value("string")
    features = {name: text if isinstance(kind, datasets.Value | None) else kind for name, kind in guessed.items()}
    return _load(config, splits, key, features=datasets.Features(features), keep_default_na=False, na_values=[""])


def _load(config: SourceConfig, splits: Sequence[str], key: str, **options: object) -> "Dataset":
    import datasets

    folder = expand_home(config.path)
    with _dataset_errors(config):
        if saved := _is_saved(folder):
            loaded = datasets.load_from_disk(str(folder))
        else:
            # The first rows of a large dataset are read without downloading the rest.
            options |= {"streaming": True} if config.num_rows else {}
            options |= {"revision": config.revision} if config.revision else {}
            loaded = datasets.load_dataset(str(folder), config.name, split=config.split, **options)
    if isinstance(loaded, datasets.DatasetDict | datasets.IterableDatasetDict):
        return _choose_split(loaded, config, splits, key)
    if saved and (config.name or config.split):
        raise ConfigError(f"gives {config.path} a name or split, but it has none.", key)
    return loaded


def first_rows(dataset: "Dataset", config: SourceConfig) -> list[Row]:
    # The library needs PyTorch to decode audio. It does decode streamed images, which may be URLs that elm cannot read.
    rows = undecoded(dataset) if _has_feature(dataset, "Audio") else dataset
    with _dataset_errors(config):
        return [from_arrow(row) for row in islice(rows, config.num_rows)]


def undecoded(rows: Any) -> Iterable[Mapping[str, Any]]:
    """Iterate without decoding images and audio, which elm does only when a batch needs them."""
    if not _has_feature(rows, "Image|Audio|Video"):
        return rows
    return (row for table in rows.with_format("arrow").iter(batch_size=16) for row in table.to_pylist())


def _has_feature(rows: object, pattern: str) -> bool:
    return bool(re.search(rf"\b({pattern})\(", repr(getattr(rows, "features", None))))


def _is_saved(folder: Path) -> bool:
    return (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file()


def _choose_split(by_split: Mapping[Any, Any], config: SourceConfig, splits: Sequence[str], key: str) -> Any:
    for split in splits:
        if split in by_split:
            return by_split[split]
    raise ConfigError(f"needs a split of {config.path}. It has {', '.join(map(str, by_split))}.", key)


@contextmanager
def _dataset_errors(config: SourceConfig) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # `datasets` has no base class for its errors.
        raise DataError(f"{config.path} is not a file, and cannot be loaded as a dataset: {error}") from error


def hub_commits(data: DataConfig, purposes: Collection[str], known: Mapping[str, str]) -> dict[str, str]:
    """Return the `known` commits and the current ones of the other hub sources, keyed by `NAME@REVISION`.

    A run records them, so that it resumes on the same rows after the hub has changed.
    """
    commits = dict(known)
    for source in (source for purpose in purposes for source in source_configs(getattr(data, purpose))):
        is_known = _name(source) in commits or source.revision in commits.values()
        if not is_known and is_on_hub(source.path) and (commit := _resolve(source)):
            commits[_name(source)] = commit
    return commits


def with_commits(data: DataConfig, commits: Mapping[str, str]) -> DataConfig:
    def pinned(source: SourceConfig) -> SourceConfig:
        return source.replace(revision=commits.get(_name(source), source.revision))

    for purpose in ("train", "eval"):
        sources = source_configs(entries := getattr(data, purpose))
        if any(_name(source) in commits for source in sources):
            update = tuple(map(pinned, sources)) if isinstance(entries, tuple) else pinned(sources[0])
            data = data.replace(**{purpose: update})
    return data


def _name(source: SourceConfig) -> str:
    return f"{source.path}@{source.revision or 'main'}"


def _resolve(source: SourceConfig) -> str | None:
    import huggingface_hub as hub

    options = {"revision": source.revision, "local_files_only": hub.is_offline_mode()}
    try:
        return hub.resolve_revision(source.path, repo_type="dataset", **options).resolved  # type: ignore[arg-type]
    except (hub.errors.RepositoryNotFoundError, hub.errors.RevisionNotFoundError, hub.errors.HFValidationError):
        return None  # Loading the dataset reports the error.
    except (hub.errors.HfHubHTTPError, hub.errors.RevisionResolutionError):
        # The `datasets` library has a cache of its own, and a resumed run still refuses rows that have changed.
        warn(f"The hub is out of reach, so this run cannot record the commit of {source.path}.")
        return None
