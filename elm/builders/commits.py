"""A run and its adapter stay with the hub commits that they began with, whatever has been pushed since."""

from pathlib import Path
from typing import Any

from elm.config import ModelConfig, RunConfig
from elm.config.runs import run_of
from elm.formats.peft.folder import read_adapter_config
from elm.hub import Repository
from elm.provenance import origin_of
from elm.train.run_directory import RunDirectory

Commits = dict[str, dict[str, Any]]
"""For each section that names a hub model: its `name`, the `revision` that was asked for, and the `commit`."""


def with_commits_pinned(config: RunConfig) -> tuple[RunConfig, Commits]:
    """Each hub model's `revision` becomes a commit: that of the run in `save_directory`, if there is one."""
    stored, commits = RunDirectory(Path(config.trainer.save_directory)).record.get("commits", {}), {}
    for key, section in config:
        if not isinstance(section, ModelConfig) or not Repository(section.name_or_path).is_on_hub:
            continue
        name, asked, known = section.name_or_path, section.revision, stored.get(key, {})
        if known.get("name") != name or asked not in (known["revision"], known["commit"]):
            commit = Repository(name, at_recorded_commit(section).revision).commit
            known = {"name": name, "revision": asked, "commit": commit}
        commits[key] = known
        config = config.model_copy(update={key: section.model_copy(update={"revision": known["commit"]})})
    return config, commits


def at_commit_of(run: RunDirectory, model: ModelConfig) -> ModelConfig:
    """The model as that run found it, if it is the one that the run asked for."""
    stored = run.record.get("commits", {}).get("model", {})
    is_same = stored.get("name") == model.name_or_path and model.revision in (None, stored.get("revision"))
    return model.model_copy(update={"revision": stored["commit"]}) if is_same else model


def at_recorded_commit(model: ModelConfig) -> ModelConfig:
    """The base at the commit that its adapter or checkpoint was trained on, unless the config asks for another."""
    if model.checkpoint is not None and run_of(model.checkpoint):
        return at_commit_of(RunDirectory.of_checkpoint(model.checkpoint), model)
    if model.adapter is None:
        return model
    adapter = Repository(model.adapter)
    settings, origin = read_adapter_config(adapter), origin_of(adapter)
    asked = origin.bases[0].revision if origin and origin.bases else None
    if settings.get("base_model_name_or_path") != model.name_or_path or model.revision not in (None, asked):
        return model
    return model.model_copy(update={"revision": settings.get("revision") or model.revision})
