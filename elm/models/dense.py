"""sentence-transformers' `Dense` modules: layers after the pooling, each in a folder of its own."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass

from elm.errors import CheckpointError
from elm.hub import Repository
from elm.models.sentence_transformers import listed_modules

WEIGHTS_FILE = "model.safetensors"
_ACTIVATIONS = {"Identity": None, "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu", "SiLU": "silu"}
_READ = {"in_features", "out_features", "bias", "activation_function"}
_FIXED = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")


@dataclass(frozen=True)
class DenseSpec:
    folder: str
    in_features: int
    out_features: int
    bias: bool
    activation: str | None


def read_dense(repository: Repository) -> tuple[DenseSpec, ...]:
    return tuple(_read(repository, folder) for kind, folder in listed_modules(repository) if kind == "Dense")


def readable_dense(repository: Repository) -> tuple[DenseSpec, ...]:
    """Hidden states need none of them, so a faulty one is refused only when texts are pooled."""
    with suppress(CheckpointError):
        return read_dense(repository)
    return ()


def _read(repository: Repository, folder: str) -> DenseSpec:
    # An export writes to this folder too.
    if not re.fullmatch(r"[\w-]+", folder):
        raise CheckpointError(f"{repository.name}/modules.json has a Dense module at {folder!r}, which is no folder.")
    place = f"{repository.name}/{folder}"
    if f"{folder}/{WEIGHTS_FILE}" not in repository.files:
        raise CheckpointError(
            f"{place} has no {WEIGHTS_FILE} for its Dense module. Pickled weights can run code when opened: "
            "convert them to safetensors."
        )
    config = repository.read_json(f"{folder}/config.json")
    for key, value in config.items():
        if value and key not in _READ and value != _FIXED.get(key):
            raise CheckpointError(f"{place}/config.json sets {key} to {json.dumps(value)}, which elm does not compute.")
    function = str(config.get("activation_function", "torch.nn.Tanh"))
    if (name := function.rpartition(".")[2]) not in _ACTIVATIONS or not function.startswith("torch."):
        raise CheckpointError(f"{place} has the activation {function}. elm computes {', '.join(_ACTIVATIONS)}.")
    if missing := sorted({"in_features", "out_features"} - config.keys()):
        raise CheckpointError(f"{place}/config.json lacks the key {missing[0]}.")
    return DenseSpec(
        folder, config["in_features"], config["out_features"], config.get("bias", True), _ACTIVATIONS[name]
    )
