"""`Family`, which describes one `model_type`, and the registry of families."""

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
    """How to build the models of one `model_type`, and how their checkpoints name each module.

    Only the first four fields are required. Pass it to `register_family` before building a model.

    Example:
        from elm.models.families import llama

        classes = {"causal-lm": "VicunaForCausalLM"}
        family = elm.Family(model_type="vicuna", architecture=llama.shape, names=llama.NAMES, classes=classes)
    """

    model_type: str
    """The `model_type` in `config.json`."""
    architecture: Callable[[dict[str, Any]], ModelSpec | Architecture]
    """Reads a `config.json`, which has transformers' defaults filled in if transformers knows the `model_type`."""
    names: Mapping[str, str]
    """Maps elm's path of each module or parameter to Hugging Face's, for both import and export."""
    classes: Mapping[str, str]
    """The tasks that it supports, the usual one first, each with the name of its class in transformers."""
    prefix: str = "model"
    """The first part of every path outside the heads. A checkpoint without a head leaves it out."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Other paths under which checkpoints store a module, each with the path that `names` gives it."""
    spare: tuple[str, ...] = ()
    """Patterns for the buffers and other tasks' heads that checkpoints hold, without the prefix."""
    rules: Mapping[str, Rule] = field(default_factory=dict)
    """The rule for each parameter that is not stored as elm holds it, by its path in elm."""
    other_prefixes: tuple[str, ...] = ()
    """Prefixes that some checkpoints have instead of `prefix`."""
    renames: Mapping[str, str] = field(default_factory=dict)
    """Maps patterns in the names that transformers writes today to what the published checkpoints have."""
    other_rules: Mapping[str, Rule] = field(default_factory=dict)
    """How transformers stores a parameter today, where `rules` differ. Experts need no entry."""
    carried: tuple[str, ...] = ()
    """Patterns like `spare`, for tensors that other tools need. An export carries them over."""
    wrappers: tuple[Wrapper, ...] = ()
    """The multimodal models that may hold it."""
    vision: Callable[[dict[str, Any]], Vision] | None = None
    """Reads the vision tower from the same config, for a model that has a tower but no wrapper."""
    held: Mapping[str, str] = field(default_factory=dict)
    """Maps patterns in the published module paths to what transformers, and so PEFT, has in memory."""
    swaps_expert_factors: bool = False
    """Whether PEFT takes the experts' outputs for their inputs, so that its A is elm's B."""
    dropout: Mapping[str, str | tuple[str, ...]] = field(default_factory=lambda: {"attention": "attention_dropout"})
    """For fields of `DropoutRates`, the key in `config.json`. Of several keys, the first that is set counts."""

    def __hash__(self) -> int:
        return hash(self.model_type)

    def alternatives(self) -> dict[str, Rule | None]:
        """Return each parameter's other layout: a rule for fused experts, or None for separate ones."""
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
    """Return the classes of a decoder for which transformers has no classifier."""
    return {"causal-lm": f"{stem}ForCausalLM", "embedding": f"{stem}Model"}


def encoder_classes(stem: str) -> dict[str, str]:
    return {"embedding": f"{stem}Model", "sequence-classification": f"{stem}ForSequenceClassification"}


def refuse_unless(config: Mapping[str, Any], **computed: object) -> None:
    """Refuse a config that sets one of these keys to anything but the value that elm computes."""
    for key, value in computed.items():
        if config.get(key) not in (None, value):
            raise CheckpointError(f"it sets {key} to {json.dumps(config[key])}, which elm does not compute.")


def by_layer_type(config: Mapping[str, Any], **choices: T) -> list[T]:
    """Return, for each layer, the choice that `layer_types` names."""
    if unknown := set(config["layer_types"]) - choices.keys():
        raise CheckpointError(f"it has layers of the type {min(unknown)}, which elm does not compute.")
    return [choices[kind] for kind in config["layer_types"]]


_families: dict[str, Family] = {}


def register_family(family: Family) -> Family:
    """Make checkpoints of the family's `model_type` loadable in this process, and return the family.

    It replaces any family of that type, including a built-in one.

    Example:
        elm.register_family(family)
        model = elm.build_model("checkpoints/vicuna")
    """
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
