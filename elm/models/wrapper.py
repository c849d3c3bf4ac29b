"""A multimodal model around a text family: how its config and tensor names differ from the text model's."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from elm.data import import_transformers
from elm.errors import CheckpointError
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
