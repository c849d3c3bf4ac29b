"""Open a LoRA adapter in PEFT's format, and read what it says about its model."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from elm.console import notice_once
from elm.errors import CheckpointError, ConfigError
from elm.formats.checkpoint import Checkpoint, names_gguf_file
from elm.formats.source import SafetensorsSource, TensorSource, View, only_pickled
from elm.models.description import Description, numbered_labels
from elm.models.family import with_text_paths
from elm.models.parameters import Part
from elm.models.rules import Split

CONFIG_FILE = "adapter_config.json"
PREFIX = "base_model.model."
MAGNITUDE = "lora_magnitude_vector"
TOKEN_ROWS = "token_adapter.trainable_tokens_delta"
# The tensors that an adapter adds. Any other replaces a weight of the base.
ADDED = re.compile(rf".*\.(lora_[AB]\.weight|lora_embedding_[AB]|{MAGNITUDE}|{re.escape(TOKEN_ROWS)})")
_WRAPPED = re.compile(r"(\.token_adapter)?\.base_layer(?=\.)")
WEIGHTS_FILE = "adapter_model.safetensors"
LABELS_FILE = "labels.json"
HEAD_FILE = "head.json"
# Beside resized embeddings that it saved in full, PEFT writes its wrapper's two copies, but never reads them.
_COPY = re.compile(r"\.(modules_to_save|original_module)\.")
_HONOURED = {"peft_type", "task_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"}
_HONOURED |= {"use_dora", "trainable_token_indices", "target_parameters"}
# These chose what was trained. elm reads that from the adapter's tensors instead.
_SHOWN_BY_TENSORS = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias"),
    *("fan_in_fan_out", "ensure_weight_tying"),
}
# Notes, options of training, and the parameters of features that another key turns on.
_INERT = {
    *("auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode", "unsloth_fixed"),
    *("lora_dropout", "runtime_config", "megatron_core", "qalora_group_size", "init_lora_weights"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
}
# Variants that compute something other than `weight + scale * b @ a`.
_VARIANTS = {
    *("use_qalora", "use_bdlora", "lora_bias", "layer_replication", "alora_invocation_tokens"),
    *("megatron_config", "arrow_config", "velora_config", "monteclora_config", "kasa_config"),
}
# Other initializations, such as PiSSA, subtract the initial adapter from the base's weights.
_PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal")


class PeftAdapter(Checkpoint):
    """A LoRA adapter in PEFT's format."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        if names_gguf_file(name):
            raise CheckpointError(f"{name} is a GGUF file, which has no {CONFIG_FILE}.")
        super().__init__(name, revision)

    @cached_property
    def config(self) -> dict[str, Any]:
        """`adapter_config.json`. A setting that elm cannot honour is refused."""
        name, config = self.name, self.read_mapping(CONFIG_FILE)
        if config.get("peft_type") != "LORA":
            raise CheckpointError(f"{name} is a {config.get('peft_type')} adapter, and elm reads only LORA.")
        if (start := config.get("init_lora_weights")) not in _PLAIN_INITS:
            raise CheckpointError(
                f"{name} sets init_lora_weights to {json.dumps(start)}, so it may belong on other weights than its "
                "base's. Merge it with PEFT first, or save it there with path_initial_model_for_weight_conversion."
            )
        others = sorted(config.keys() - _HONOURED - _SHOWN_BY_TENSORS - _INERT)
        if used := [key for key in others if config[key]]:
            raise CheckpointError(f"{name} sets {used[0]}, which elm cannot honour. Merge it with PEFT first.")
        if unknown := [key for key in others if key not in _VARIANTS and config[key] is not None]:
            notice_once(f"{name} has settings that elm does not know, and takes to be off: {', '.join(unknown)}.")
        _check_sizes(name, config)
        _check_lists(name, config)
        return config

    @cached_property
    def weights(self) -> TensorSource:
        if self.config and WEIGHTS_FILE not in self.files and "adapter_model.bin" in self.files:
            raise only_pickled(self)
        return SafetensorsSource(self.name, [self.path(WEIGHTS_FILE)])

    @property
    def labels(self) -> tuple[str, ...]:
        """The labels of the classification head that it holds, if elm wrote it."""
        return tuple(self.read_optional_json(LABELS_FILE))

    def base_revision(self, base: str, revision: str | None) -> str | None:
        """Return the commit of `base` that it was trained on, unless `revision` asks for another."""
        asked = self.origin.bases[0].revision if self.origin and self.origin.bases else None
        is_its_base = self.config.get("base_model_name_or_path") == base and revision in (None, asked)
        return (self.config.get("revision") if is_its_base else None) or revision

    def config_for(self, description: Description) -> dict[str, Any]:
        """Return the config with the paths that elm uses for the text model."""
        config = dict(self.config)
        for key in ("rank_pattern", "alpha_pattern") if description.wrapper else ():
            patterns = with_text_paths(config.get(key) or {})
            config[key] = {description.in_checkpoint(pattern): value for pattern, value in patterns.items()}
        return config

    def weights_for(self, description: Description) -> TensorSource:
        """Return the tensors for the parts of the model that elm loads, under the names that elm uses."""
        names, head = {}, description.family.names.get("head")
        for stored in self.weights.tensors:
            path = stored.removeprefix(PREFIX)
            is_copy = (plain := _COPY.sub(".", stored)) != stored and plain in self.weights.tensors
            if not is_copy and not description.is_in_idle_tower(path):
                module, dot, rest = description.usual_name(path).partition(".")
                usual = (head if head and description.family.aliases.get(module) == head else module) + dot + rest
                names[stored if usual == path else PREFIX + description.in_checkpoint(usual)] = stored
        return View(self.weights, names)

    def labels_for(self, description: Description) -> tuple[str, ...]:
        """Return the labels of the head that it holds, or else the model's."""
        name = f"{PREFIX}{description.hugging_face_path(description.task.head[-1])}.weight"
        head = self.weights_for(description).tensors.get(name)
        if head is None or head.shape[0] == len(description.labels):
            return self.labels or description.labels
        return self.labels or numbered_labels(head.shape[0])

    def changed_tower(self, description: Description) -> str | None:
        """Return a tensor with which it changes a tower that elm does not load. Training on text leaves B at zero."""
        names = sorted(name for name in self.weights.tensors if description.is_in_idle_tower(name.removeprefix(PREFIX)))
        changes = (name for name in names if ".lora_A." not in name)
        changed = next((name for name in changes if ".lora_B." not in name or self.weights.read(name).any()), None)
        if names:
            effect = "They do not affect text" if changed else "They are untrained, so they change nothing"
            notice_once(f"{self.name} has {len(names)} tensors for towers, which elm does not load. {effect}.")
        return changed and changed.removeprefix(PREFIX)

    def require_trainable(self, description: Description) -> None:
        """Refuse an adapter that a run could not save, as it saves one rank and scale and no unloaded tower."""
        if tower := self.changed_tower(description):
            message = f"has {tower}, which a run could not save again. Merge it with `elm merge` first."
            raise ConfigError(message, "model.adapter")
        if patterns := [key for key in ("rank_pattern", "alpha_pattern") if self.config.get(key)]:
            raise cannot_train(patterns[0])


def rank_and_scale(config: dict[str, Any], path: str | None = None) -> tuple[int, float]:
    """Return the rank and scale of the layer at `path`. None stands for the layers that no pattern names."""

    def setting(key: str, patterns: str) -> Any:
        by_pattern = (config.get(patterns) or {}).items() if path else ()
        return next((value for name, value in by_pattern if re.match(rf"(.*\.)?({name})$", path or "")), config[key])

    rank, alpha = setting("r", "rank_pattern"), setting("lora_alpha", "alpha_pattern")
    return rank, alpha / (rank**0.5 if config.get("use_rslora") else rank)


def factor_name(path: str, half: str) -> str:
    return f"{PREFIX}{path}.lora_{half}.weight"


def table_factor_name(path: str, half: str) -> str:
    """Name a factor of the embeddings. PEFT's A is elm's `b` transposed, and its B is elm's `a`."""
    return f"{PREFIX}{path}.lora_embedding_{half}"


def fused_factor_name(experts: str, depth: int, half: str) -> str:
    """PEFT wraps the experts' module once for each adapted parameter, the last one outermost."""
    return factor_name(experts + ".base_layer" * depth, half)


def name_in_base(stored: str) -> str:
    return _WRAPPED.sub("", stored.removeprefix(PREFIX))


def token_indices(config: dict[str, Any]) -> dict[str | None, list[int]]:
    """Return the trained token ids by the suffix of a module's path. None stands for the embeddings."""
    indices = config.get("trainable_token_indices") or {}
    return indices if isinstance(indices, dict) else {None: indices}


def table_rows_in(adapter: TensorSource, description: Description) -> int:
    """Return the number of rows if the adapter holds the full embeddings, and otherwise 0."""
    table = f"{description.hugging_face_path('embedding')}.weight"
    return next((info.shape[0] for name, info in adapter.tensors.items() if name_in_base(name) == table), 0)


@dataclass(frozen=True)
class FusedLayout:
    """Where a projection's factors lie in PEFT's: an A of [experts * rank, in], and a B of [out, rank * experts]."""

    rows: Split
    """The projection's share of the outputs."""
    swapped: bool

    @classmethod
    def of(cls, description: Description, part: Part) -> Self:
        family, name = description.family, f"{part.name}.weight"
        rule = family.alternatives()[name] or family.rules[name]
        rows = next((transform for transform in rule.transforms if isinstance(transform, Split)), Split(0, 1))
        return cls(rows, family.swaps_expert_factors)

    def stored_rows(self, outputs: int) -> slice:
        return self.rows.stored_index((slice(0, outputs),), (outputs,))[0]

    def shapes(self, experts: int, outputs: int, inputs: int, rank: int) -> tuple[tuple[int, int], tuple[int, int]]:
        sizes = inputs, outputs * self.rows.parts
        of_a, of_b = reversed(sizes) if self.swapped else sizes
        return (experts * rank, of_a), (of_b, rank * experts)

    def fuse(self, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Convert [experts, rank, in] and [experts, out, rank] to PEFT's layout."""
        if self.swapped:
            a, b = b.swapaxes(1, 2), a.swapaxes(1, 2)
        return a.reshape(-1, a.shape[2]), b.transpose(1, 2, 0).reshape(b.shape[1], -1)

    def split(self, a: np.ndarray, b: np.ndarray, experts: int) -> tuple[np.ndarray, np.ndarray]:
        a, b = a.reshape(experts, -1, a.shape[1]), b.reshape(len(b), -1, experts).transpose(2, 0, 1)
        return (b.swapaxes(1, 2), a.swapaxes(1, 2)) if self.swapped else (a, b)


def cannot_train(what: str) -> ConfigError:
    message = f"has {what}, which a run could not save again. Merge it with `elm export`, and train the result."
    return ConfigError(message, "model.adapter")


def _check_sizes(name: str, config: dict[str, Any]) -> None:
    for key, patterns, kind in (("r", "rank_pattern", int), ("lora_alpha", "alpha_pattern", int | float)):
        by_pattern = config.get(patterns) or {}
        values = [config.get(key), *by_pattern.values()] if isinstance(by_pattern, dict) else [None]
        if not all(isinstance(value, kind) and value > 0 for value in values):  # type: ignore[operator]
            raise CheckpointError(f"{name}/{CONFIG_FILE} needs numbers above 0 for {key} and in {patterns}.")
        for pattern in by_pattern:
            try:
                re.compile(pattern)
            except re.error as error:
                raise CheckpointError(f"{name}: {pattern} in {patterns} is not a regular expression.") from error


def _check_lists(name: str, config: dict[str, Any]) -> None:
    for key in ("target_parameters", "modules_to_save"):
        if not isinstance(paths := config.get(key) or [], list) or not all(isinstance(path, str) for path in paths):
            raise CheckpointError(f"{name}/{CONFIG_FILE} needs a list of paths for {key}.")
    indices = config.get("trainable_token_indices") or []
    for ids in indices.values() if isinstance(indices, dict) else [indices]:
        are_ids = isinstance(ids, list) and all(isinstance(token, int) and token >= 0 for token in ids)
        if not are_ids or len(set(ids)) < len(ids):
            raise CheckpointError(f"{name}/{CONFIG_FILE} needs distinct token ids in trainable_token_indices.")
