"""LoRA adapters in PEFT's format."""

from pathlib import Path
from typing import Any

import numpy as np

from elm.checkpoint.load import Binding, load_bindings
from elm.checkpoint.source import SafetensorsSource, TensorSource
from elm.checkpoint.tensors import fetch
from elm.checkpoint.writer import write_json, write_safetensors
from elm.errors import CheckpointError
from elm.files import atomic_folder
from elm.hub import Repository
from elm.layers.lora import Lora
from elm.models.base import Model
from elm.models.description import Description, numbered_labels
from elm.models.lora import adapted_parts, linear_parts
from elm.parallel.hosts import is_primary

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
LABELS_FILE = "labels.json"
TASK_TYPES = {
    "causal-lm": "CAUSAL_LM",
    "sequence-classification": "SEQ_CLS",
    "seq2seq": "SEQ_2_SEQ_LM",
    "embedding": "FEATURE_EXTRACTION",
}
_PREFIX = "base_model.model."
# Variants that compute something other than `weight + scale * b @ a` with one scale.
_UNSUPPORTED = ("use_dora", "rank_pattern", "alpha_pattern", "layer_replication", "alora_invocation_tokens")


def open_adapter(repository: Repository) -> tuple[dict[str, Any], TensorSource]:
    config = repository.read_json(CONFIG_FILE)
    if config.get("peft_type") != "LORA":
        raise CheckpointError(f"{repository.name} is a {config.get('peft_type')} adapter, and elm reads only LORA.")
    if used := [key for key in _UNSUPPORTED if config.get(key)]:
        raise CheckpointError(f"{repository.name} sets {used[0]}, which elm cannot honour. Merge it with PEFT first.")
    return config, SafetensorsSource(repository.name, [repository.path(WEIGHTS_FILE)])


def adapter_labels(repository: Repository, description: Description) -> tuple[str, ...]:
    """The labels of the classifier's head that an adapter brings, or else the model's own."""
    head = open_adapter(repository)[1].tensors.get(f"{_PREFIX}{description.hugging_face_path('classifier')}.weight")
    if names := repository.read_optional_json(LABELS_FILE):
        return tuple(names)
    return (
        description.labels
        if head is None or head.shape[0] == len(description.labels)
        else numbered_labels(head.shape[0])
    )


def load_adapter(model: Model, repository: Repository) -> None:
    config, source = open_adapter(repository)
    rank = config["r"]
    scale = config["lora_alpha"] / (rank**0.5 if config.get("use_rslora") else rank)
    wanted = [head for head in _head_bindings(model) if head.tensors[0] in source.tensors]
    for module, paths, *_ in linear_parts(model):
        present = [any(_tensor(path, half) in source.tensors for half in "AB") for path in paths]
        if any(present):
            module.lora = Lora(module.weight, rank, scale)
            for half, weight in (("A", module.lora.a), ("B", module.lora.b)):
                names = [_tensor(path, half) if found else None for path, found in zip(paths, present, strict=True)]
                wanted.append(Binding(weight, names))
    if left := sorted(set(source.tensors) - {name for binding in wanted for name in binding.tensors}):
        raise CheckpointError(
            f"{repository.name} holds {left[0]}, which adapts no linear layer of {model.description.repository.name}."
        )
    load_bindings(wanted, source, model.runtime)


def export_adapter(model: Model, folder: Path, *, replace: bool = False) -> None:
    parts = adapted_parts(model)
    tensors: dict[str, np.ndarray] = {}
    for part in parts:
        for place, path in part.places():
            for half, weight in (("A", part.module.lora.a), ("B", part.module.lora.b)):
                tensors[_tensor(path, half)] = fetch(weight.get_value(), place)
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
    if not is_primary():
        return
    with atomic_folder(folder, replace=replace) as draft:
        write_safetensors(draft / WEIGHTS_FILE, tensors)
        write_json(draft / CONFIG_FILE, config)
        if labels := model.description.labels:
            write_json(draft / LABELS_FILE, labels)


def _head_bindings(model: Model) -> list[Binding]:
    heads = [part.module for part in model.head_parts()]
    own = (each for each in model.parameters() if any(each.module is head for head in heads))
    return [Binding(parameter.variable, [f"{_PREFIX}{parameter.names[0]}"]) for parameter in own]


def _saved_modules(model: Model) -> list[str]:
    """PEFT wraps a head of two layers as one module."""
    paths, inside = [part.paths[0] for part in model.head_parts()], f"{model.description.family.prefix}."
    return sorted({path if path.startswith(inside) else path.partition(".")[0] for path in paths})


def _tensor(path: str, half: str) -> str:
    return f"{_PREFIX}{path}.lora_{half}.weight"


def _shortest_targets(model: Model) -> list[str]:
    """Last names, as servers expect, except where a layer with no adapter has the same one."""
    plain = {part.paths[0].rpartition(".")[2] for part in linear_parts(model) if part.module.lora is None}
    paths = [path for part in adapted_parts(model) for path in part.paths]
    return sorted({path if (last := path.rpartition(".")[2]) in plain else last for path in paths})
