"""What elm needs to know about a kind of checkpoint, and the table of those it knows."""

import importlib
import json
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from elm.errors import CheckpointError
from elm.layers.architecture import Architecture


@dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str
    """As in `config.json`."""
    architecture: Callable[[dict[str, Any]], Architecture]
    """Reads a `config.json` whose omitted keys have been filled in."""
    names: Mapping[str, str]
    """From a module's path in elm to its path in Hugging Face's model. It drives import and export alike."""
    classes: Mapping[str, str]
    """The tasks that it supports, the usual one first, each with the name of its class in transformers."""
    prefix: str = "model"
    """What paths begin with, except those of heads. A checkpoint without a head leaves it out."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Other paths under which checkpoints store a module, each with the path that `names` gives it."""
    spare: tuple[str, ...] = ()
    """Patterns for the buffers and other tasks' heads that checkpoints hold, without the prefix."""

    def __hash__(self) -> int:
        return hash(self.model_type)


def decoder_classes(stem: str, language_model: str = "ForCausalLM") -> dict[str, str]:
    return {"causal-lm": stem + language_model} | encoder_classes(stem)


def encoder_classes(stem: str) -> dict[str, str]:
    return {"embedding": f"{stem}Model", "sequence-classification": f"{stem}ForSequenceClassification"}


def refuse_unless(config: Mapping[str, Any], **computed: Any) -> None:
    """Refuse a config that sets one of these keys to anything but the value that elm computes."""
    for key, value in computed.items():
        if config.get(key) not in (None, value):
            raise CheckpointError(f"it sets {key} to {json.dumps(config[key])}, which elm does not compute.")


_families: dict[str, Family] = {}


def register_family(family: Family) -> Family:
    """From now on, checkpoints of its `model_type` load. It replaces any family of that type."""
    _import_built_in()
    _families[family.model_type] = family
    return family


def families() -> Mapping[str, Family]:
    _import_built_in()
    return _families


@cache
def _import_built_in() -> None:
    package = importlib.import_module("elm.models.families")
    for module in pkgutil.iter_modules(package.__path__):
        family = importlib.import_module(f"{package.__name__}.{module.name}").FAMILY
        _families[family.model_type] = family
