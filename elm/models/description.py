"""What a checkpoint holds, from its `config.json` alone."""

import copy
import json
from dataclasses import dataclass, field
from typing import Any

from elm.data import import_transformers
from elm.errors import CheckpointError, ConfigError
from elm.hub import Repository
from elm.layers.architecture import Architecture
from elm.layers.mlp import ACTIVATIONS
from elm.models.family import Family, families


@dataclass(frozen=True)
class Description:
    family: Family
    architecture: Architecture
    task: str
    repository: Repository = field(compare=False)
    config: dict[str, Any] = field(compare=False)
    """`config.json` as it was written."""

    def hugging_face_path(self, path: str) -> str:
        """Translate a module's path by the longest beginning that the family names."""
        start = max((name for name in self.family.names if f"{path}.".startswith(f"{name}.")), key=len)
        return self.family.names[start] + path.removeprefix(start)


def describe(repository: Repository, task: str = "auto") -> Description:
    config = repository.read_json("config.json")
    try:
        family = _family(config)
        architecture = family.architecture(_with_defaults(config))
        _check(architecture)
    except CheckpointError as error:
        raise CheckpointError(f"{repository.name} cannot be loaded: {error}") from error
    except KeyError as error:
        raise CheckpointError(f"{repository.name}/config.json lacks the key {error}.") from error
    return Description(family, architecture, _task(config, task), repository, config)


def _family(config: Any) -> Family:
    model_type: Any = config.get("model_type") if isinstance(config, dict) else None
    if model_type not in families():
        raise CheckpointError(f"its model_type is {json.dumps(model_type)}. elm supports {', '.join(families())}.")
    return families()[model_type]


def _with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    try:
        return import_transformers().AutoConfig.for_model(**copy.deepcopy(config)).to_dict()
    except Exception as error:  # transformers' validators raise many types.
        raise CheckpointError(f"its config.json is not valid: {error}") from error


def _check(architecture: Architecture) -> None:
    if architecture.activation not in ACTIVATIONS:
        raise CheckpointError(f"its activation {architecture.activation!r} is not one of {', '.join(ACTIVATIONS)}.")
    if architecture.heads % architecture.kv_heads:
        raise CheckpointError(f"its {architecture.kv_heads} KV heads do not divide its {architecture.heads} heads.")


def _task(config: dict[str, Any], wanted: str) -> str:
    name = (config.get("architectures") or ["ForCausalLM"])[0]
    if wanted not in ("auto", "causal-lm") or (wanted == "auto" and not name.endswith("ForCausalLM")):
        raise ConfigError(f"is {wanted} for a {name}, and only causal-lm is supported.", "model.task")
    return "causal-lm"
