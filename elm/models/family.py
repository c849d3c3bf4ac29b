"""`Family` and `Wrapper`, which describe one `model_type` each, and the registry of families."""

import importlib
import json
import pkgutil
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar

from elm.data import import_transformers
from elm.errors import CheckpointError
from elm.layers.architecture import Architecture
from elm.layers.spec import ModelSpec
from elm.models.rules import Rule, Stack, fused_experts
from elm.models.vision import Vision

TEXT_CONFIG = "text_config"
_TIED = "tie_word_embeddings"
# Keys that transformers reads at the top level only, and those that either level may set.
_OUTER_KEYS = {"architectures", "quantization_config", "id2label", "label2id", "num_labels", "problem_type"}
_SHARED_KEYS = {"dtype", "torch_dtype", "bos_token_id", "eos_token_id", "pad_token_id", _TIED}
# The dots may be escaped, since lists of modules also hold regular expressions.
_BEFORE_HEAD = re.compile(r"\b(model\\?\.)?language_model\\?\.(?=lm_head\b)")
_TEXT_MODEL = re.compile(r"\b(model\\?\.)?(language|text)_model(\\?\.model)?\b")
_VISION_KEYS = re.compile(r"model_type|vision_.*|(image|video)_token_id")


@dataclass(frozen=True, kw_only=True)
class Wrapper:
    model_type: str
    """The `model_type` in `config.json`."""
    text_type: str
    """The family of a `text_config` that has no `model_type`."""
    classes: Mapping[str, str]
    """Each task for which transformers has a class with the towers."""
    towers: tuple[str, ...]
    """The modules beside the text model, with their projectors."""
    renames: Mapping[str, str] = field(default_factory=dict)
    """Maps patterns in the towers' published names to what transformers has in memory."""
    holds_causal_lm: bool = False
    """Whether `lm_head` is inside `language_model`, rather than beside it."""
    unread: tuple[str, ...] = ()
    """Keys of the text family that the wrapper's head does not apply."""
    text_module: str = "language_model"
    may_be_flat: bool = False
    """Whether published configs have the text model's keys at the top level."""
    vision: Callable[[dict[str, Any]], Vision] | None = None
    """Reads the whole config, with its omitted keys filled in. Without it the model is loaded for text alone."""

    def __hash__(self) -> int:
        return hash(self.model_type)

    @property
    def tower_pattern(self) -> str:
        """A pattern for the whole path of a tower, or of anything in one."""
        return rf"(model\.)?({'|'.join(self.towers)})(\..*)?"

    def module_path(self, path: str, is_headless: bool) -> str:
        """Return the path of a text model's module in transformers, which is how PEFT names it."""
        if re.fullmatch(self.tower_pattern, path):
            return path
        if is_headless or self.holds_causal_lm:
            return f"{self.text_module}.{path}"
        return re.sub(r"^model\.", f"model.{self.text_module}.", path)

    def tower_path(self, stored: str) -> str:
        """Return the path of a tower's tensor in transformers, however the checkpoint names it."""
        for pattern, current in self.renames.items():
            stored = re.sub(pattern, current, stored)
        return f"model.{stored.removeprefix('model.')}"

    def unwrap(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Return the config that the text model would have by itself."""
        text = config.get(TEXT_CONFIG)
        if self.may_be_flat and text is None:
            text = {key: value for key, value in config.items() if not _VISION_KEYS.fullmatch(key)}
        if not isinstance(text, dict):
            raise CheckpointError(f"it is a {self.model_type} model with no {TEXT_CONFIG}.")
        # transformers' classifiers take the pad token from the text config alone.
        from_text = {"pad_token_id"}
        # Before transformers 5, those that may be flat were saved as tied in the text config alone.
        if self.holds_causal_lm or (self.may_be_flat and text.get(_TIED)):
            from_text.add(_TIED)
        lifted = _OUTER_KEYS | (_SHARED_KEYS - from_text)
        defaults = {
            "model_type": self.text_type,
            _TIED: getattr(import_transformers().CONFIG_MAPPING[self.model_type], _TIED, False),
        }
        inner = defaults | text | {key: value for key, value in config.items() if key in lifted and value is not None}
        inner["architectures"] = config.get("architectures")
        if inner["model_type"] == "mistral":  # Only outside a wrapper does transformers take it for Ministral.
            inner.pop("layer_types", None)
        if "quantization_config" in inner:
            inner["quantization_config"] = with_text_paths(inner["quantization_config"])
        return inner

    def wrap(self, config: Mapping[str, Any], text: Mapping[str, Any]) -> dict[str, Any]:
        """Apply the changes in `text` to `config`, with each key at the level where other loaders look for it."""
        before = self.unwrap(config)
        changes = {key: value for key, value in text.items() if key == _TIED or before.get(key, ...) != value}
        removed = before.keys() - text.keys()
        if config.get(TEXT_CONFIG) is None:
            return {key: value for key, value in config.items() if key not in removed} | changes
        inner = {key: value for key, value in config[TEXT_CONFIG].items() if key not in removed | _OUTER_KEYS}
        inner |= {key: value for key, value in changes.items() if key not in _OUTER_KEYS}
        outer = {key: value for key, value in config.items() if key not in removed}
        outer |= {key: value for key, value in text.items() if key in _OUTER_KEYS}
        return outer | {key: changes[key] for key in changes if key in _SHARED_KEYS} | {TEXT_CONFIG: inner}


def wrapper_classes(stem: str, *, classifier: bool = False) -> dict[str, str]:
    classes = {"causal-lm": f"{stem}ForConditionalGeneration", "embedding": f"{stem}Model"}
    return classes | ({"sequence-classification": f"{stem}ForSequenceClassification"} if classifier else {})


def text_path(path: str) -> str:
    """Return a path, or a pattern for one, as the text model would have it by itself."""
    return _TEXT_MODEL.sub("model", _BEFORE_HEAD.sub("", path))


def with_text_paths(settings: Any) -> Any:
    """Apply `text_path` to every string in another tool's settings."""
    if isinstance(settings, dict):
        return {text_path(key): with_text_paths(value) for key, value in settings.items()}
    if isinstance(settings, list):
        return [with_text_paths(value) for value in settings]
    return text_path(settings) if isinstance(settings, str) else settings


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
    overflows_fp16: bool = False
    """Whether its published weights are known to overflow fp16, which `loader.dtype: auto` then never chooses."""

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
