"""What elm needs to know about a kind of checkpoint, and the table of those it knows."""

import importlib
import json
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar

from elm.errors import CheckpointError
from elm.layers.architecture import Architecture
from elm.layers.spec import ModelSpec
from elm.models.rules import Rule, Stack, fused_experts
from elm.models.vision import Vision
from elm.models.wrapper import Wrapper

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str
    """As in `config.json`."""
    architecture: Callable[[dict[str, Any]], ModelSpec | Architecture]
    """Reads a `config.json` whose omitted keys have been filled in."""
    names: Mapping[str, str]
    """From the path of a module or a parameter in elm to Hugging Face's. It drives import and export alike."""
    classes: Mapping[str, str]
    """The tasks that it supports, the usual one first, each with the name of its class in transformers."""
    prefix: str = "model"
    """What paths begin with, except those of heads. A checkpoint without a head leaves it out."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Other paths under which checkpoints store a module, each with the path that `names` gives it."""
    spare: tuple[str, ...] = ()
    """Patterns for the buffers and other tasks' heads that checkpoints hold, without the prefix."""
    rules: Mapping[str, Rule] = field(default_factory=dict)
    """By its path in elm, each parameter that is not stored as elm holds it."""
    other_prefixes: tuple[str, ...] = ()
    """What some checkpoints have in place of `prefix`."""
    renames: Mapping[str, str] = field(default_factory=dict)
    """Patterns in the names that transformers writes today, each with what the published names have in its place."""
    other_rules: Mapping[str, Rule] = field(default_factory=dict)
    """How transformers stores a parameter today, where `rules` differ. Experts need no entry."""
    carried: tuple[str, ...] = ()
    """Patterns like `spare`, for tensors that other tools need. An export carries them over."""
    wrappers: tuple[Wrapper, ...] = ()
    """The multimodal models that may hold it."""
    vision: Callable[[dict[str, Any]], Vision] | None = None
    """Reads the same config, where the model has a tower and no wrapper."""
    held: Mapping[str, str] = field(default_factory=dict)
    """Patterns in the published paths of modules, each with what transformers, and so PEFT, has in its place."""
    swaps_expert_factors: bool = False
    """Whether PEFT takes the experts' outputs for their inputs, so that its A is elm's B."""
    dropout: Mapping[str, str | tuple[str, ...]] = field(default_factory=lambda: {"attention": "attention_dropout"})
    """For fields of `DropoutRates`, the key in `config.json`. Of several keys, the first that is set counts."""

    def __hash__(self) -> int:
        return hash(self.model_type)

    def alternatives(self) -> dict[str, Rule | None]:
        """The other way to store a parameter: experts are fused, or with None one by one."""
        found: dict[str, Rule | None] = {}
        for name, path in self.names.items():
            if name.endswith(".down_experts"):
                module = name.removesuffix(".down_experts")
                gated = f"{module}.gate_experts" in self.names
                found |= fused_experts(module, path.partition(".{expert}")[0], gated=gated)
        fused = [name for name, rule in self.rules.items() if any(isinstance(one, Stack) for one in rule.transforms)]
        return found | dict.fromkeys(fused) | dict(self.other_rules)


def decoder_classes(stem: str, language_model: str = "ForCausalLM") -> dict[str, str]:
    return {"causal-lm": stem + language_model} | encoder_classes(stem)


def generator_classes(stem: str) -> dict[str, str]:
    """For a decoder that transformers has no classifier of."""
    return {"causal-lm": f"{stem}ForCausalLM", "embedding": f"{stem}Model"}


def encoder_classes(stem: str) -> dict[str, str]:
    return {"embedding": f"{stem}Model", "sequence-classification": f"{stem}ForSequenceClassification"}


def refuse_unless(config: Mapping[str, Any], **computed: Any) -> None:
    """Refuse a config that sets one of these keys to anything but the value that elm computes."""
    for key, value in computed.items():
        if config.get(key) not in (None, value):
            raise CheckpointError(f"it sets {key} to {json.dumps(config[key])}, which elm does not compute.")


def by_layer_type(config: Mapping[str, Any], **choices: T) -> list[T]:
    """For each layer, the choice that `layer_types` names."""
    if unknown := set(config["layer_types"]) - choices.keys():
        raise CheckpointError(f"it has layers of the type {min(unknown)}, which elm does not compute.")
    return [choices[kind] for kind in config["layer_types"]]


_families: dict[str, Family] = {}


def register_family(family: Family) -> Family:
    """From now on, checkpoints of its `model_type` load. It replaces any family of that type."""
    _import_built_in()
    _families[family.model_type] = family
    return family


def families() -> Mapping[str, Family]:
    _import_built_in()
    return _families


def wrappers() -> Mapping[str, Wrapper]:
    return {wrapper.model_type: wrapper for family in families().values() for wrapper in family.wrappers}


@cache
def _import_built_in() -> None:
    package = importlib.import_module("elm.models.families")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
    _families.update(sorted(package.BUILT_IN.items()))
