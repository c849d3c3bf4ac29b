"""PEFT folders for the tiny Llama, and its checkpoint with one merged in, written without elm's own code."""

import json
import shutil

import numpy as np
from safetensors.numpy import load_file, save_file


def write_adapter(base, folder, rank, targets, alpha=8, extra=(), **config):
    """`targets` are parts of the weights' names."""
    random, tensors = np.random.default_rng(rank), dict(extra)
    for name, weight in sorted(load_file(base / "model.safetensors").items()):
        if weight.ndim == 2 and any(target in name for target in targets):
            path = name.removesuffix(".weight")
            tensors[f"{path}.lora_A.weight"] = random.normal(0, 0.15, (rank, weight.shape[1]))
            tensors[f"{path}.lora_B.weight"] = random.normal(0, 0.15, (weight.shape[0], rank))
    folder.mkdir(parents=True)
    stored = {f"base_model.model.{name}": values.astype(np.float32) for name, values in tensors.items()}
    save_file(stored, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": alpha} | config)
    )
    return folder


def write_merged(base, adapter, folder):
    shutil.copytree(base, folder)
    config = json.loads((adapter / "adapter_config.json").read_text())
    weights, factors = load_file(base / "model.safetensors"), load_file(adapter / "adapter_model.safetensors")
    for name, weight in weights.items():
        a, b = (f"base_model.model.{name.removesuffix('weight')}lora_{half}.weight" for half in "AB")
        if a in factors:
            weights[name] = weight + config["lora_alpha"] / config["r"] * factors[b] @ factors[a]
    save_file(weights, folder / "model.safetensors")
    return folder
