"""LoRA adapters in PEFT's format."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from elm.checkpoint.adapted_base import PREFIX, changes_to_base
from elm.checkpoint.adapter_config import CONFIG_FILE, rank_and_scale, read_adapter_config
from elm.checkpoint.load import Binding, load_bindings
from elm.checkpoint.source import Index, SafetensorsSource, TensorSource, View, check_tensors
from elm.checkpoint.task_files import task_config
from elm.checkpoint.tensors import fetch
from elm.checkpoint.writer import write_json, write_safetensors
from elm.console import notice_once
from elm.errors import CheckpointError, ConfigError
from elm.files import atomic_folder
from elm.hub import Repository
from elm.layers.lora import Lora
from elm.models.base import Model
from elm.models.description import Description
from elm.models.detection import HEAD_MODULES, numbered_labels
from elm.models.lora import adapted_parts, linear_parts
from elm.models.wrapper import with_text_paths
from elm.parallel.hosts import is_primary

WEIGHTS_FILE = "adapter_model.safetensors"
LABELS_FILE = "labels.json"
HEAD_FILE = "head.json"
TASK_TYPES: dict[str, str | None] = {
    "causal-lm": "CAUSAL_LM",
    "sequence-classification": "SEQ_CLS",
    "seq2seq": "SEQ_2_SEQ_LM",
    "embedding": "FEATURE_EXTRACTION",
    "image-text-to-text": "CAUSAL_LM",
    "token-classification": "TOKEN_CLS",
    "question-answering": "QUESTION_ANS",
    # PEFT has no type for these.
    "speech-to-text": None,
    "image-classification": None,
}


def open_adapter(repository: Repository) -> tuple[dict[str, Any], TensorSource]:
    config = read_adapter_config(repository)
    return config, SafetensorsSource(repository.name, [repository.path(WEIGHTS_FILE)])


def open_adapter_for(repository: Repository, description: Description) -> tuple[dict[str, Any], TensorSource]:
    """What it holds for the text model, by the names that elm uses."""
    config, source = open_adapter(repository)
    names = {}
    for stored in source.tensors:
        path = stored.removeprefix(PREFIX)
        if not description.is_in_idle_tower(path):
            usual = description.usual_name(path)
            names[stored if usual == path else PREFIX + description.in_checkpoint(usual)] = stored
    if description.wrapper:
        for key in ("rank_pattern", "alpha_pattern"):
            patterns = with_text_paths(config.get(key) or {})
            config[key] = {description.in_checkpoint(pattern): value for pattern, value in patterns.items()}
    return config, View(source, names)


def with_adapted_tower(repository: Repository, description: Description) -> Description:
    """Training on text alone leaves a tower's B factors at zero, and then the adapter changes nothing there."""
    _, source = open_adapter(repository)
    in_towers = [name for name in sorted(source.tensors) if description.is_in_idle_tower(name.removeprefix(PREFIX))]
    changes = (name for name in in_towers if ".lora_A." not in name)
    changed = next((name for name in changes if ".lora_B." not in name or source.read(name).any()), None)
    if in_towers:
        effect = "They do not affect text" if changed else "They are untrained, and change nothing"
        notice_once(f"{repository.name} has {len(in_towers)} tensors for towers, which elm does not load. {effect}.")
    return replace(description, adapted_tower=changed and changed.removeprefix(PREFIX))


def adapter_labels(repository: Repository, description: Description) -> tuple[str, ...]:
    """The labels of the classifier's head that an adapter brings, or else the model's own."""
    _, source = open_adapter_for(repository, description)
    head = source.tensors.get(f"{PREFIX}{description.hugging_face_path(HEAD_MODULES[description.task][-1])}.weight")
    if names := repository.read_optional_json(LABELS_FILE):
        return tuple(names)
    return (
        description.labels
        if head is None or head.shape[0] == len(description.labels)
        else numbered_labels(head.shape[0])
    )


def require_trainable(repository: Repository, description: Description) -> None:
    """A run saves one rank and scale, and nothing of the base."""
    if description.adapted_tower:
        raise ConfigError(
            f"has {description.adapted_tower}, which a run could not save again. Merge it with `elm merge` first.",
            "model.adapter",
        )
    config, source = open_adapter_for(repository, description)
    patterns = [key for key in ("rank_pattern", "alpha_pattern") if config.get(key)]
    if extras := [*patterns, *changes_to_base(source, description)]:
        raise ConfigError(
            f"has {extras[0].removeprefix(PREFIX)}, which a run could not save again. "
            "Merge it with `elm export`, and train the result.",
            "model.adapter",
        )


def load_adapter(model: Model, repository: Repository) -> None:
    """Its factors of linear layers, and a classifier's head. `AdaptedBase` brings the rest."""
    config, source = open_adapter_for(repository, model.description)
    factors = _Factors(source, config)
    wanted = [head for head in _head_bindings(model) if head.tensors[0] in source.tensors]
    for module, paths, *_ in linear_parts(model):
        if adapted := [path for path in paths if any(_tensor(path, half) in source.tensors for half in "AB")]:
            module.lora = Lora(module.weight, factors.stack(adapted, module.weight.get_value().shape), factors.scale)
            for half, weight in (("A", module.lora.a), ("B", module.lora.b)):
                wanted.append(Binding(weight, [_tensor(path, half) if path in adapted else None for path in paths]))
    used = {*changes_to_base(source, model.description), *(name for binding in wanted for name in binding.tensors)}
    if left := sorted(source.tensors.keys() - used):
        raise CheckpointError(
            f"{repository.name} holds {left[0]}, which adapts no linear layer of {model.description.repository.name}."
        )
    load_bindings(wanted, factors, model.runtime)


class _Factors:
    """The layers of a stack share one rank and scale. Lower ranks are padded with zeros, and B takes up the scale."""

    def __init__(self, source: TensorSource, config: dict[str, Any]) -> None:
        self.name, self.tensors = source.name, dict(source.tensors)
        self.scale = rank_and_scale(config)[1]
        self._source, self._config = source, config
        self._gains: dict[str, float] = {}

    def stack(self, paths: list[str], shape: tuple[int, ...]) -> int:
        """Give these layers, whose weights have `shape`, a common rank, and return it."""
        outputs, inputs = shape[-2:]
        sizes = {path: rank_and_scale(self._config, path) for path in paths}
        common = max(rank for rank, _ in sizes.values())
        for path, (rank, scale) in sizes.items():
            a, b = _tensor(path, "A"), _tensor(path, "B")
            check_tensors({a: (rank, inputs), b: (outputs, rank)}, self._source)
            self.tensors[a] = self.tensors[a]._replace(shape=(common, inputs))
            self.tensors[b] = self.tensors[b]._replace(shape=(outputs, common))
            self._gains |= {a: 1, b: scale / self.scale}
        return common

    def read(self, tensor: str, index: Index = ()) -> np.ndarray:
        if tensor not in self._gains:
            return self._source.read(tensor, index)
        values = self._source.read(tensor).astype(np.float32) * self._gains[tensor]
        missing = np.subtract(self.tensors[tensor].shape, values.shape)
        return np.pad(values, [(0, count) for count in missing])[index]


def export_adapter(model: Model, folder: Path, *, replace: bool = False) -> None:
    parts = adapted_parts(model)
    tensors: dict[str, np.ndarray] = {}
    for part in parts:
        for place, path in part.places():
            for half, weight in (("A", part.module.lora.a), ("B", part.module.lora.b)):
                tensors[_tensor(_in_peft(model, path), half)] = fetch(weight.get_value(), place)
    tensors |= {str(head.tensors[0]): fetch(head.weight.get_value(), ()) for head in _head_bindings(model)}
    lora = parts[0].module.lora
    rank = lora.a.get_value().shape[-2]
    config = {
        "peft_type": "LORA",
        "task_type": TASK_TYPES[model.task],
        "base_model_name_or_path": model.description.repository.name,
        "revision": model.description.repository.revision,
        "r": rank,
        "lora_alpha": round(lora.scale * rank, 9),
        "lora_dropout": float(lora.dropout),
        "bias": "none",
        "target_modules": _shortest_targets(model),
        "fan_in_fan_out": model.description.transposed,
        "modules_to_save": _saved_modules(model) or None,
    }
    if wrapper := model.description.task_wrapper:
        # Towers have layers of the same names.
        if any(model.description.is_in_tower(part.paths[0]) for part in parts):
            config["target_modules"] = sorted(_in_peft(model, path) for part in parts for path in part.paths)
        else:
            config["exclude_modules"] = wrapper.tower_pattern
    if not is_primary():
        return
    with atomic_folder(folder, replace=replace) as draft:
        write_safetensors(draft / WEIGHTS_FILE, tensors)
        write_json(draft / CONFIG_FILE, config)
        if labels := model.description.labels:
            write_json(draft / LABELS_FILE, labels)
            if problem := task_config(model.description).get(
                "problem_type", model.description.config.get("problem_type")
            ):
                write_json(draft / HEAD_FILE, {"problem_type": problem})


def _head_bindings(model: Model) -> list[Binding]:
    heads = [part.module for part in model.head_parts()]
    own = (each for each in model.parameters() if any(each.module is head for head in heads))
    return [Binding(parameter.variable, [f"{PREFIX}{parameter.names[0]}"]) for parameter in own]


def _saved_modules(model: Model) -> list[str]:
    """PEFT wraps a head of two layers as one module."""
    paths, inside = [part.paths[0] for part in model.head_parts()], f"{model.description.family.prefix}."
    return sorted({path if path.startswith(inside) else path.partition(".")[0] for path in paths})


def _in_peft(model: Model, path: str) -> str:
    wrapper = model.description.task_wrapper
    return wrapper.module_path(path, model.task) if wrapper else path


def _tensor(path: str, half: str) -> str:
    return f"{PREFIX}{path}.lora_{half}.weight"


def _shortest_targets(model: Model) -> list[str]:
    """Last names, as servers expect, except where a layer or an expert with no adapter has the same one."""
    text = (part for part in linear_parts(model) if not model.description.is_in_tower(part.paths[0]))
    plain = {part.paths[0].rpartition(".")[2] for part in text if part.module.lora is None}
    experts = {"gate_proj", "up_proj", "down_proj"} if model.description.spec.router else set()

    def target(path: str) -> str:
        names = path.split(".")
        # No more than two, since transformers renames the modules further up in some families.
        return path if names[-1] in plain else ".".join(names[-2 if names[-1] in experts else -1 :])

    return sorted({target(_in_peft(model, path)) for part in adapted_parts(model) for path in part.paths})
