"""A run's stored config, and what it means to name a run, its adapter or its checkpoint as a config or a model."""

import os
from pathlib import Path
from typing import Any, TypeVar

from elm.config.document import COMMAND_LINE, Document, Key, map_leaves
from elm.config.interpolation import escape
from elm.config.schema.base import PathRole
from elm.config.schema.model import ModelConfig
from elm.config.schema.run import RunConfig
from elm.config.shapes import Shape
from elm.config.validation import validate
from elm.config.yaml_file import read_document
from elm.console import notice_once
from elm.errors import CheckpointError, ConfigError
from elm.formats.checkpoint import Checkpoint
from elm.provenance import RUN_FILE
from elm.runs.folder import ADAPTER_FILE, absolute_path, is_checkpoint, result_in, run_in, run_of

Config = TypeVar("Config", bound=RunConfig)


def document_of(name: str | os.PathLike[str]) -> Document | None:
    """Return the config of a run, a sweep or a checkpoint, without the mesh and actions that it trained with."""
    path = absolute_path(name)
    if (run := path.parents[1] if is_checkpoint(path) else run_in(path)) is None:
        return None
    document = _run_document(run)
    if is_checkpoint(path):
        document.tree["model"]["checkpoint"] = escape(str(path))
    for key in ("sharding", "actions", "sweep"):
        document.tree.pop(key, None)
    return document


def config_of(run: Path) -> RunConfig:
    return validate(_run_document(run), RunConfig)


def start_for_adapter(run: Path) -> ModelConfig:
    """Return the run's `model` section. The adapter's copy of the chat template wins, as the file may have changed."""
    model = config_of(run).model
    has_template = (run / "adapter/chat_template.jinja").is_file() and model.tokenizer is None
    return model.replace(chat_template=None) if has_template else model


def with_runs_opened(config: Config) -> Config:
    """Complete each model section that names a run, an adapter or a checkpoint. The user's settings stay."""
    for name, section in config:
        if not isinstance(section, ModelConfig):
            continue
        update: dict[str, Any] = {}
        path = str((result := result_in(section.name_or_path)) or section.name_or_path)
        if is_checkpoint(path):
            earlier = config_of(absolute_path(path).parents[1])
            inherited = _inherited(section, earlier.model) | {"checkpoint": path}
            # Adapters were trained on the quantized base, so they keep its quantization.
            if earlier.trainer.lora is not None and getattr(section, "quantization", config.quantization) is None:
                (update if name == "model" else inherited)["quantization"] = earlier.quantization
        elif os.path.isfile(Path(path, ADAPTER_FILE)) and not Path(path, "config.json").exists():  # noqa: PTH113
            if section.adapter not in (None, path):
                raise ConfigError(
                    f"is set, but {path} is an adapter too. Merge one with `elm export`.", f"{name}.adapter"
                )
            inherited = _inherited(section, _base_of(path)) | {"adapter": path, "checkpoint": None}
        elif result:
            inherited = {"name_or_path": path}
        else:
            continue
        config = config.replace(**update | {name: section.replace(**inherited)})
    return config


def without_spent_settings(config: RunConfig, document: Document) -> RunConfig:
    """Drop the settings that say how a run began, such as `from_scratch`, if its result has replaced the model."""
    model, is_named = config.model, document.origin(("model", "name_or_path")) == COMMAND_LINE
    keys = [key for key in ("from_scratch", "adapter", "checkpoint") if getattr(model, key)]
    keys = [key for key in keys if document.origin(("model", key)) != COMMAND_LINE]
    is_run_config = document.folder is not None and (document.folder / RUN_FILE).is_file()
    if not keys or (is_run_config and not is_named):
        return config
    run = run_of(model.name_or_path) or run_in(model.name_or_path)
    began = config_of(run).model if run else None
    if is_checkpoint(model.name_or_path):  # It is built as its run began.
        return config.replace(model=model.replace(**{key: getattr(began, key) for key in keys}))
    spent = {key for key in keys if began and getattr(began, key) == getattr(model, key)}
    if "from_scratch" in keys:
        is_gguf = model.name_or_path.lower().endswith(".gguf")  # It has no record.
        origin = None if run or not os.path.isdir(model.name_or_path) else Checkpoint(model.name_or_path).origin  # noqa: PTH112
        if run or (origin and origin.is_trained) or (is_named and is_gguf):
            spent.add("from_scratch")
    for key in sorted(spent):
        notice_once(f"model.{key} is left out, since {model.name_or_path} is a trained result.")
    unset = {key: ModelConfig.model_fields[key].default for key in spent}
    return config.replace(model=model.replace(**unset))


def _run_document(run: Path) -> Document:
    """Read a run's config. If the run has moved, so do the paths that exist at the same place relative to it."""
    document = read_document(run / "config.yaml")
    trainer = document.tree.setdefault("trainer", {})
    before, shape = str(trainer.get("save_directory", run)), Shape.of(RunConfig)

    def moved(key: Key, value: object) -> object:
        if not (isinstance(value, str) and value.startswith("/") and shape.at(key).marked(PathRole.INPUT)):
            return value
        beside = os.path.normpath(run / os.path.relpath(value, before))
        return escape(beside) if os.path.exists(beside) else value  # noqa: PTH110

    if before.startswith("/") and before != str(run):
        document.tree = map_leaves(moved, document.tree)
    document.tree["trainer"]["save_directory"] = escape(str(run))
    return document


def _base_of(adapter: str) -> ModelConfig:
    if run := run_of(adapter):
        return start_for_adapter(run)
    settings = Checkpoint(adapter).read_json(ADAPTER_FILE)
    if not isinstance(base := isinstance(settings, dict) and settings.get("base_model_name_or_path"), str) or not base:
        raise CheckpointError(f"{adapter} is an adapter that names no base. Name one, and add model.adapter={adapter}.")
    return ModelConfig(name_or_path=base)


def _inherited(section: ModelConfig, earlier: ModelConfig) -> dict[str, Any]:
    given = section.model_fields_set - {"name_or_path"}
    return {key: value for key, value in earlier if key not in given or getattr(section, key) is None}
