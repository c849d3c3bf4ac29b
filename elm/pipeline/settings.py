"""What decides a stage's result: its settings, with each input's content in place of its path."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from elm.config.document import Document, Key, dotted, map_leaves, parse_key, walk
from elm.config.interpolation import escape
from elm.config.pipeline import Stage
from elm.config.schema.base import PathRole
from elm.config.schema.eval import METRICS, split_metric
from elm.config.schema.rewards import RewardConfig
from elm.config.schema.stages import SECTIONS, StageConfig
from elm.config.shapes import Shape
from elm.config.validation import find_path, validate
from elm.pipeline.contents import code_files, code_of, content_of
from elm.runs.folder import result_in

Settings = dict[str, Any]
"""The values that differ from their defaults, by dotted key."""

_CONTENT, _CODE, _ON = "content:", "code:", "on"
_CHANGES_SHOWN = 5
_MERGE_PATHS = ("model", "base_model", "source", "tokenizer_source", "chat_template")
# These change where a stage runs, or what it logs and keeps, but not its result.
_FREE_NAMES = {"sharding", "api_key", "concurrency", "timeout_seconds", "retries"}
_FREE_KEYS = {
    "eval.require",
    *(f"inference.{key}" for key in ("served_model_name", "allowed_origins", "max_queued_requests", "hbm_utilization")),
    *(f"trainer.{key}" for key in ("save_directory", "save_steps", "saves_per_epoch", "save_total_limit")),
    *(f"trainer.{key}" for key in ("log_steps", "report_to", "use_wandb", "wandb", "sample_generations")),
    *(f"trainer.{key}" for key in ("profile_steps", "peak_tflops", "gradient_checkpointing", "offload")),
}


def settings_of(stage: Stage, config: StageConfig) -> Settings:
    def content(path: str) -> str:
        return _CONTENT + content_of(str(result_in(path) or path))

    return _settings(stage, config, content, lambda function: _CODE + code_of(function))


def named_settings(stage: Stage, config: StageConfig, folder: Path) -> Settings:
    """Return the settings for people to read, with the names of files and stages, and no paths."""

    def name(path: str) -> str:
        inside = Path(path).relative_to(folder).parts if Path(path).is_relative_to(folder) else ()
        return f"${{stage:{inside[0]}}}" if inside and inside[0] in stage.inputs else Path(path).name

    settings = _settings(stage, config, name, lambda function: Path(function).name)
    if "trainer.lora" in settings and config.trainer.lora:
        settings["trainer.lora.rank"] = config.trainer.lora.rank
    sections = {key.rpartition(".")[0] for key in settings}
    return {key: value for key, value in settings.items() if key not in sections}


def changes(stage: Stage, before: Settings, after: Settings) -> str:
    """Say how a stage's settings differ."""
    stages = {dotted(reference.key): reference.stage for reference in stage.references}

    def shown(key: str, settings: Settings) -> str:
        *section, name = parse_key(key)
        field = Shape.of(StageConfig).at(tuple(section)).fields.get(name)
        value = settings.get(key, None if field is None or field.is_required() else field.default)
        return (
            "not set"
            if value is None
            else "a file"
            if _is(value, _CONTENT)
            else f"{json.dumps(value, default=str):.80}"
        )

    def change(key: str) -> str:
        new = after.get(key)
        if _is(new, _CONTENT):
            return f"the result of {stages[key]} has changed" if key in stages else f"the content of {key} has changed"
        if _is(new, _CODE):
            return f"the code of {key} has changed"
        return f"{key} was {shown(key, before)} and is {shown(key, after)}"

    found = [change(key) for key in before | after if before.get(key) != after.get(key)]
    return "; ".join(found[:_CHANGES_SHOWN]) + ("; and more" if found[_CHANGES_SHOWN:] else "")


def _is(value: object, mark: str) -> bool:
    return isinstance(value, str) and value.startswith(mark)


def _settings(stage: Stage, config: StageConfig, path: Callable[[str], str], code: Callable[[str], str]) -> Settings:
    trainer, shape = config.trainer, Shape.of(StageConfig)
    # A default that is written out is no change.
    config = config.replace_in("trainer", **trainer.objective_settings)
    tree = config.model_dump(mode="json", include={"run", *_sections(config)}, exclude_defaults=True)
    if config.quantization and "quantization" in tree:
        tree["quantization"]["dtype"] = config.quantization.dtype
    if config.run == "merge":
        tree["merge"] = recipe_of(stage, config)
    if config.run == "train" and "total_batch_size" in trainer.model_fields_set and trainer.max_length == "auto":
        tree["trainer"]["total_batch_size"] = trainer.total_batch_size  # Only one that is not set may shrink.
    if config.run == "eval" and trainer.trainer_type in METRICS and config.eval.tasks == ("perplexity",):
        # The gate, or a default that is written out, then chooses between the perplexity and the objective.
        written = config.eval.tasks if "tasks" in config.eval.model_fields_set else ()
        tasks = sorted({split_metric(key)[0] for key in config.eval.require}) or [*written]
        tree["eval"] = tree.get("eval", {}) | ({"tasks": tasks} if tasks else {})
    compares = trainer.keep_best or trainer.early_stopping_patience
    free = _FREE_KEYS | (set() if compares else {"trainer.evaluation_steps", "trainer.evaluations_per_epoch"})
    settings = {}
    for key, value in _leaves(tree, free):
        if isinstance(value, str) and shape.at(key).marked(PathRole.FUNCTION):
            value = code(value)
        elif isinstance(value, str) and key[0] == "merge" and key[-1] in _MERGE_PATHS:
            value = "+".join(path(part) if part.startswith("/") else part for part in _merge_parts(value))
        elif isinstance(value, str) and value.startswith("/") and shape.at(key).marked(PathRole.INPUT):
            value = path(value)
        settings[dotted(key)] = value
    return settings


def _sections(config: StageConfig) -> set[str]:
    sections = set(SECTIONS[config.run])
    if config.run == "train":
        sections.remove("inference")
    if config.run == "eval" and config.trainer.trainer_type == "sft" and not isinstance(config.data.eval, float):
        sections.remove("trainer")
    if config.filter and not any(map(_reads_tokens, config.filter.rewards)):
        sections.remove("model")
    return sections


def _reads_tokens(reward: RewardConfig) -> bool:
    files = code_files(reward.function) if reward.function else ()
    return bool(reward.length) or any(b"completion_ids" in file.read_bytes() for file in files)


def _leaves(tree: Mapping[str, Any], free: set[str]) -> Iterator[tuple[Key, Any]]:
    """Yield the values, and a mark for each section that is off by default, such as `lora: {}`."""
    shape = Shape.of(StageConfig)
    for key, value in walk(tree):
        # The keys of a user's own mapping, such as `data.columns`, may have any name.
        fields = [name for depth, name in enumerate(key) if name in shape.at(key[:depth]).fields]
        if _FREE_NAMES & {*fields} or any(dotted(key[:length]) in free for length in (1, 2)):
            continue
        if "json_schema" in key[:-1]:
            continue
        if key[-1:] == ("json_schema",) and isinstance(value, dict):
            yield key, json.dumps(value)  # The answers follow the order of its properties.
        elif not isinstance(value, dict | list) or value == []:
            yield key, value
        elif isinstance(value, dict) and key[1:] and key[0] != "merge" and shape.at(key).allows(type(None)):
            yield key, _ON


def recipe_of(stage: Stage, config: StageConfig) -> dict[str, Any]:
    """Return the recipe of a merge stage, checked, and with absolute paths."""
    from elm.merging.recipe import Recipe

    def located(key: Key, leaf: object) -> object:
        if isinstance(leaf, str) and key[-1] in _MERGE_PATHS:
            leaf = "+".join(find_path(part, stage.document.folder) for part in _merge_parts(leaf))
        return escape(leaf) if isinstance(leaf, str) else leaf

    recipe = map_leaves(located, config.merge)
    origins = {key[1:]: origin for key, origin in stage.document.origins.items() if key[:1] == ("merge",)}
    written_as = {key: ("stages", stage.name, "merge", *key) for key in origins}
    validate(Document(dict(recipe), origins, written_as=written_as), Recipe)
    return recipe


def _merge_parts(text: str) -> list[str]:
    """Split mergekit's `BASE+ADAPTER`."""
    return [text] if os.path.exists(text) else text.split("+")  # noqa: PTH110
