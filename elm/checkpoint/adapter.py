"""LoRA adapters in PEFT's format."""

from pathlib import Path
from typing import Any

import numpy as np

from elm.checkpoint.export import fetch
from elm.checkpoint.load import Binding, load_bindings
from elm.checkpoint.source import SafetensorsSource, TensorSource
from elm.checkpoint.writer import write_json, write_safetensors
from elm.errors import CheckpointError
from elm.files import atomic_folder
from elm.hub import Repository
from elm.layers.linear import Lora
from elm.models.base import Model
from elm.models.lora import adapted_parts, linear_parts

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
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


def load_adapter(model: Model, repository: Repository) -> None:
    config, source = open_adapter(repository)
    rank = config["r"]
    scale = config["lora_alpha"] / (rank**0.5 if config.get("use_rslora") else rank)
    wanted = []
    for module, paths, _ in linear_parts(model):
        present = [any(_tensor(path, half) in source.tensors for half in "AB") for path in paths]
        if any(present):
            module.lora = Lora(module, rank, scale)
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
    for module, paths, span in parts:
        for at, path in enumerate(paths):
            for half, weight in (("A", module.lora.a), ("B", module.lora.b)):
                tensors[_tensor(path, half)] = fetch(weight.get_value(), None if span is None else at)
    lora = parts[0].module.lora
    rank = lora.a.get_value().shape[-2]
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model.description.repository.name,
        "revision": model.description.repository.revision,
        "r": rank,
        "lora_alpha": round(lora.scale * rank, 9),
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": _shortest_targets(model),
    }
    with atomic_folder(folder, replace=replace) as draft:
        write_safetensors(draft / WEIGHTS_FILE, tensors)
        write_json(draft / CONFIG_FILE, config)


def _tensor(path: str, half: str) -> str:
    return f"{_PREFIX}{path}.lora_{half}.weight"


def _shortest_targets(model: Model) -> list[str]:
    """Last names, as servers expect, except where a layer with no adapter has the same one."""
    plain = {part.paths[0].rpartition(".")[2] for part in linear_parts(model) if part.module.lora is None}
    paths = [path for part in adapted_parts(model) for path in part.paths]
    return sorted({path if (last := path.rpartition(".")[2]) in plain else last for path in paths})
