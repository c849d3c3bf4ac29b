"""The commits of hub datasets. A run records them, so that it resumes on the same rows after the hub has changed."""

from collections.abc import Collection, Mapping

from elm.config.schema.data import DataConfig, SourceConfig
from elm.console import warn
from elm.data.sources.hub import is_on_hub, source_configs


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
