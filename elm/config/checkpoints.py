"""A run's `checkpoints/STEP`, named as a config or as a model. It holds only what trained, so the run has the rest."""

import os
from pathlib import Path
from typing import Any

from elm.config.document import Document
from elm.config.interpolation import escape
from elm.config.reading import read_document
from elm.config.schema.model import ModelConfig
from elm.config.schema.run import RunConfig
from elm.config.validation import validate
from elm.errors import CheckpointError
from elm.files import expand_home


def is_checkpoint(name: str | os.PathLike[str]) -> bool:
    """Whether it has the form RUN/checkpoints/STEP. One that its run does not hold is an error."""
    path = _absolute(name)
    if path.parent.name != "checkpoints" or not path.name.isdecimal() or not (path.parents[1] / "run.json").is_file():
        return False
    if not path.is_dir():
        steps = sorted(int(other.name) for other in path.parent.glob("*") if other.name.isdecimal())
        raise CheckpointError(f"{name} does not exist. The run's checkpoints: {', '.join(map(str, steps)) or 'none'}.")
    return True


def document_of(checkpoint: str | os.PathLike[str]) -> Document:
    """The run's config, for that step. Its mesh and actions were for training."""
    document = _run_document(checkpoint)
    document.tree["model"]["checkpoint"] = escape(str(_absolute(checkpoint)))
    for key in ("sharding", "actions"):
        document.tree.pop(key, None)
    return document


def run_config_of(checkpoint: str | os.PathLike[str]) -> RunConfig:
    return validate(_run_document(checkpoint), RunConfig)


def with_checkpoints_opened(config: RunConfig) -> RunConfig:
    """Where a model is a checkpoint, fill its section in from the run's. What the user has set stays."""
    for name, section in config:
        if not isinstance(section, ModelConfig) or not is_checkpoint(section.name_or_path):
            continue
        run = run_config_of(section.name_or_path)
        given = section.model_fields_set - {"name_or_path"}
        inherited: dict[str, Any] = {
            key: value for key, value in run.model if key not in given or getattr(section, key) is None
        }
        inherited["checkpoint"] = section.name_or_path
        update: dict[str, Any] = {}
        # Adapters have learned to suit the base as it was rounded.
        if run.trainer.lora is not None and getattr(section, "quantization", config.quantization) is None:
            (update if name == "model" else inherited)["quantization"] = run.quantization
        config = config.model_copy(update=update | {name: section.model_copy(update=inherited)})
    return config


def _run_document(checkpoint: str | os.PathLike[str]) -> Document:
    return read_document(_absolute(checkpoint).parents[1] / "config.yaml")


def _absolute(name: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(expand_home(name)))  # noqa: PTH100 (links stay as the user named them)
