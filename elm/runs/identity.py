"""What identifies a run: its settings, its inputs' content and its hub commits. A resumed run must agree on all."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from elm.config import ModelConfig, RunConfig
from elm.console import warn
from elm.data import Batches
from elm.formats.checkpoint import open_checkpoint
from elm.formats.peft.folder import PeftAdapter
from elm.runs.checkpoint import RunStep
from elm.runs.folder import RunDirectory, run_of
from elm.runs.migration import COMMIT_PREFIX, VERSION_KEY, how_to_export, is_old, version_of, with_old_names

_SOURCES = ("name_or_path", "revision", "tokenizer", "chat_template", "adapter", "checkpoint")
# These do not change what a step computes, or are covered by the fingerprint of what they point to.
_FREE_KEYS = (
    "actions",
    "sweep",
    "data",
    "sharding",
    "inference",
    "eval",
    "loader.attention",
    *(
        f"{section}.{key}"
        for section in ("model", "reference_model", "teacher_model", "reward_model")
        for key in (*_SOURCES, "sharding", "loader.attention")
    ),
    "trainer.rewards",
    "trainer.sample_generations",
    "trainer.num_train_epochs",
    "trainer.max_training_steps",
    "trainer.gradient_checkpointing",
    "trainer.offload",
    "trainer.log_steps",
    "trainer.profile_steps",
    "trainer.peak_tflops",
    "trainer.evaluation_steps",
    "trainer.evaluations_per_epoch",
    "trainer.early_stopping_patience",
    "trainer.save_steps",
    "trainer.saves_per_epoch",
    "trainer.report_to",
    "trainer.save_total_limit",
    "trainer.save_merged",
    "trainer.save_directory",
    "trainer.use_wandb",
    "trainer.wandb",
)
_AUTO_KEYS = ("loader.dtype", "loader.param_dtype", "loader.attention", "trainer.gradient_checkpointing")

REWRITES_KEY = "data.train.spelled"
"""What the run rewrote for its chat template. Version 1 did not record it."""
_TOKENS_KEY = "data.train.tokens"

Commits = dict[str, dict[str, Any]]
"""For each section that names a hub model: its `name`, the `revision` that was asked for, and the `commit`."""


def run_identity(config: RunConfig, fingerprints: Mapping[str, str]) -> dict[str, Any]:
    settings = {
        key: value
        for key, value in _flatten(config.model_dump(mode="json")).items()
        if not any(f"{key}.".startswith(f"{free}.") for free in _FREE_KEYS)
    }
    return with_old_names(settings) | {f"{name}.fingerprint": value for name, value in fingerprints.items()}


def data_identity(directory: RunDirectory, train: Batches, data_commits: Mapping[str, str]) -> dict[str, Any]:
    """Return what the identity holds of how the data were read."""
    identity = {VERSION_KEY: version_of(directory), REWRITES_KEY: train.rewrites, _TOKENS_KEY: train.token_checksum}
    return identity | {COMMIT_PREFIX + name: commit for name, commit in data_commits.items()}


def check_identity(directory: RunDirectory, identity: Mapping[str, Any]) -> None:
    """Refuse to resume a different run. Settings that elm has gained since the run began are not compared."""
    directory.check()
    stored = directory.identity
    changed = [key for key, value in identity.items() if stored.get(key, value) != value]
    # The fingerprint covers which rows gave examples, and elm 0.1 kept some that now give none.
    of_tokens = {REWRITES_KEY, _TOKENS_KEY, *(["data.train.fingerprint"] if is_old(directory.path) else [])}
    if not of_tokens.issuperset(changed):
        causes = [_change(key, stored[key], identity[key]) for key in changed if key != _TOKENS_KEY]
        raise directory.error(f"holds a different run: {'; '.join(causes)}.", restarts=True)
    if changed:
        raise directory.error(f"holds a run whose data now give other tokens.{how_to_export(directory)}")


def warn_of_unchecked_tokens(directory: RunDirectory) -> None:
    if is_old(directory.path) and _TOKENS_KEY not in directory.identity:
        warn("elm 0.1 began this run and recorded no checksum of its tokens. Some kinds of rows now give other tokens.")


def choices_of(config: RunConfig) -> dict[str, Any]:
    settings = _flatten(config.model_dump(mode="json"))
    return {key: settings[key] for key in _AUTO_KEYS}


def with_commits_pinned(config: RunConfig) -> tuple[RunConfig, Commits]:
    """Replace each hub model's `revision` by a commit: that of the run in `save_directory`, if there is one."""
    stored, commits = RunDirectory(Path(config.trainer.save_directory)).record.get("commits", {}), {}
    for key, section in config:
        if not isinstance(section, ModelConfig) or not open_checkpoint(section.name_or_path).is_on_hub:
            continue
        name, asked, known = section.name_or_path, section.revision, stored.get(key, {})
        if known.get("name") != name or asked not in (known["revision"], known["commit"]):
            commit = open_checkpoint(name, at_recorded_commit(section).revision).commit
            known = {"name": name, "revision": asked, "commit": commit}
        commits[key] = known
        config = config.replace(**{key: section.replace(revision=known["commit"])})
    return config, commits


def at_commit_of(run: RunDirectory, model: ModelConfig) -> ModelConfig:
    """Pin the model to the commit that `run` used, if it is the model that the run asked for."""
    stored = run.record.get("commits", {}).get("model", {})
    is_same = stored.get("name") == model.name_or_path and model.revision in (None, stored.get("revision"))
    return model.replace(revision=stored["commit"]) if is_same else model


def at_recorded_commit(model: ModelConfig) -> ModelConfig:
    """Pin the base to the commit that its adapter or checkpoint was trained on, unless the config asks for another."""
    if model.checkpoint is not None and run_of(model.checkpoint):
        return at_commit_of(RunStep(model.checkpoint).run, model)
    if model.adapter is None:
        return model
    return model.replace(revision=PeftAdapter(model.adapter).base_revision(model.name_or_path, model.revision))


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the settings by dotted key. A section has a key too, so that turning it on or off is a change."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        nested = isinstance(value, dict)
        flat |= {prefix + key: "set", **_flatten(value, f"{prefix}{key}.")} if nested else {prefix + key: value}
    return flat


def _change(key: str, before: object, after: object) -> str:
    if key.endswith(".fingerprint"):
        return f"the content of {key.removesuffix('.fingerprint')} has changed"
    return f"{key} was {json.dumps(before)} and is now {json.dumps(after)}"
