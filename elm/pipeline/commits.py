"""A pipeline keeps each hub model at the commit that it first used, as a run does. A rerun then needs no network."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from elm.config.document import Key, dotted, replaced, walk
from elm.config.pipeline import Stage
from elm.errors import CheckpointError, ConfigError
from elm.formats.checkpoint import open_checkpoint


def pinned_commits(stages: list[Stage], known: Mapping[str, str]) -> dict[str, str]:
    """Return `known`, with the commit of each `name@revision` that it lacks."""
    commits = dict(known)
    for stage in stages:
        for key, name, revision in _hub_models(stage):
            with stage.document.locating_errors():
                try:
                    commits[f"{name}@{revision}"] = (
                        commits.get(f"{name}@{revision}") or open_checkpoint(name, revision).commit
                    )
                except CheckpointError as error:
                    raise ConfigError(f"cannot be opened. {error}", dotted((*key, "name_or_path"))) from error
    return commits


def at_commits(stage: Stage, commits: Mapping[str, str]) -> Stage:
    tree = stage.document.tree
    for key, name, revision in _hub_models(stage):
        if commit := commits.get(f"{name}@{revision}"):
            tree = replaced(tree, (*key, "revision"), commit)
    return replace(stage, document=replace(stage.document, tree=tree))


def _hub_models(stage: Stage) -> Iterator[tuple[Key, str, str]]:
    """An adapter or a checkpoint has recorded its base's commit itself."""
    config, references = stage.config(), {reference.key for reference in stage.references}
    written = dict(walk(stage.document.tree))
    for key, section in walk(config.model_dump(exclude={"merge"})):
        if not isinstance(section, dict) or "revision" not in section or not isinstance(written.get(key), dict):
            continue
        name = section.get("name_or_path", "")
        is_named = (
            name and (*key, "name_or_path") not in references and not (section["adapter"] or section["checkpoint"])
        )
        if is_named and open_checkpoint(name).is_on_hub and (stage.kind != "filter" or key != ("model",)):
            yield key, name, section["revision"] or "main"
