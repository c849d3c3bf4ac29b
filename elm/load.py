"""Turn whatever the user names as a config into a `RunConfig`."""

import os
import shlex
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from elm.config.compose import compose, parse_override
from elm.config.document import COMMAND_LINE, Document, Key, map_leaves, merged, nested
from elm.config.other_tools import tool_of
from elm.config.pipeline import has_stages, read_pipeline
from elm.config.schema.run import RunConfig
from elm.config.validation import validate
from elm.config.yaml_file import SUFFIXES, as_tree, read_document
from elm.errors import ConfigError
from elm.runs.config import document_of, with_runs_opened, without_spent_settings

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | RunConfig


def load_config(config: ConfigSource, *overrides: str) -> RunConfig:
    """Compose and validate a config, without touching a device or the network.

    Args:
        config: A YAML or JSON file, a dict, a hub id, a GGUF file, or the folder of a model, an adapter or a run.
        overrides: Settings and presets as on the command line, such as `trainer.seed=1` or `quantization=nf4`.

    Raises:
        ConfigError: With the key, file and line of each mistake.

    Example:
        config = elm.load_config("sft.yaml", "trainer.learning_rate=1e-4")
    """
    if isinstance(config, RunConfig) and not overrides:
        return config
    return validate_run(compose_run(config, overrides))


def validate_run(document: Document) -> RunConfig:
    if has_stages(document):
        return _defaults_of(document)
    return with_runs_opened(without_spent_settings(validate(document, RunConfig), document))


def _defaults_of(pipeline: Document) -> RunConfig:
    """Check a pipeline's stages, and return its top-level sections. Without a model, they take its first one."""
    models = [stage.document.tree.get("model") for stage in read_pipeline(pipeline).stages if not stage.references]
    model = next(filter(None, models), {"name_or_path": "none"})
    top = {name: value for name, value in pipeline.tree.items() if name in RunConfig.model_fields}
    tree = map_leaves(lambda _, leaf: None if "${stage" in str(leaf) else leaf, top)
    return validate(replace(pipeline, tree={"model": model} | tree), RunConfig).with_pipeline(pipeline)


def compose_run(config: ConfigSource, overrides: Sequence[str]) -> Document:
    """Return everything that the user set, before validation."""
    return compose_document(read_source(config), config, overrides)


def compose_document(file: Document, config: ConfigSource, overrides: Sequence[str]) -> Document:
    """Apply the overrides, which may use EasyDeL's key names too. `file` is what was read from `config`."""
    document = compose(file, [parse_override(line) for line in overrides])
    trainer = document.tree.get("trainer")
    if trainer is None or (isinstance(trainer, dict) and trainer.get("save_directory") is None):
        default = nested(("trainer", "save_directory"), f"runs/{_run_name(config, document)}")
        document.tree = merged(document.tree, default)
    return document


def read_source(config: ConfigSource) -> Document:
    if isinstance(config, RunConfig):
        return deepcopy(config.pipeline) or Document(as_tree(config, complete=False))
    if isinstance(config, Mapping):
        from omegaconf import DictConfig, OmegaConf

        given = OmegaConf.to_container(config) if isinstance(config, DictConfig) else config
        return Document(map_leaves(_python_value, given))
    path = Path(config)
    if document := document_of(path):
        return document
    if not os.path.isdir(path):  # noqa: PTH112 (pathlib raises on text too long for a name)
        if path.suffix.lower() in SUFFIXES:
            document = read_document(path)
            if tool := tool_of(document.tree):
                command = f"elm init --from {shlex.quote(str(path))} --out elm.yaml"
                raise ConfigError(f"{path} is a config of {tool}. Convert it first: {command}")
            return document
        if os.path.exists(path) and path.suffix.lower() != ".gguf":  # noqa: PTH110
            raise ConfigError(
                f"{path} is not a config. Name a .yaml, .yml or .json file, a model's folder, a GGUF file or a hub id."
            )
        if "=" in str(config):
            raise ConfigError(f"Name a config file or a model before the override of {str(config).partition('=')[0]}.")
    return Document({"model": {"name_or_path": os.fspath(config)}}, {(): COMMAND_LINE})


def _python_value(_: Key, leaf: object) -> object:
    if isinstance(leaf, BaseModel):
        return as_tree(leaf, complete=False)
    return os.fspath(leaf) if isinstance(leaf, os.PathLike) else leaf


def _run_name(config: ConfigSource, document: Document) -> str:
    if document.folder and isinstance(config, str | os.PathLike):
        return Path(config).stem
    model = document.tree.get("model")
    name = Path(str(model.get("name_or_path", ""))).name if isinstance(model, dict) else ""
    return name if name.strip(".") and "${" not in name else "elm"
