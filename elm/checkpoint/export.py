"""Write a model as a Hugging Face folder, with any adapter merged in."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from elm.checkpoint.load import load_weights
from elm.checkpoint.source import open_weights
from elm.checkpoint.writer import write_json, write_weights
from elm.errors import CheckpointError
from elm.files import atomic_folder
from elm.hub import Repository
from elm.models.base import Model
from elm.models.description import describe

# The largest relative distance between the logits before and after. Only a merged adapter causes any.
_TOLERANCE = {4: 1e-3, 2: 0.1}


def export_model(model: Model, tokenizer: Any, folder: Path, *, replace: bool = False) -> float:
    """Write the folder atomically, read it back, and return how far its logits are from the model's."""
    description = model.description
    with atomic_folder(folder, replace=replace) as draft:
        write_weights(draft, model_tensors(model))
        config = {key: value for key, value in description.config.items() if key != "torch_dtype"}
        write_json(draft / "config.json", config | {"dtype": model.runtime.param_dtype.name})
        if generation := _generation_config(model, tokenizer):
            write_json(draft / "generation_config.json", generation)
        if tokenizer is not None:
            tokenizer.save_pretrained(draft)
        drift = _drift(model, draft)
        if not drift <= _TOLERANCE[min(model.runtime.dtype.itemsize, model.runtime.param_dtype.itemsize)]:
            raise CheckpointError(f"{folder} was not written: read back, its logits were off by {drift:.2%}.")
    return drift


def model_tensors(model: Model) -> Iterator[tuple[str, np.ndarray]]:
    for module, paths, span in model.parts():
        for at, path in enumerate(paths):
            layer = None if span is None else at
            weight = fetch(module.weight.get_value(), layer)
            if (lora := getattr(module, "lora", None)) is not None:
                change = fetch(lora.b.get_value(), layer) @ fetch(lora.a.get_value(), layer)
                weight = (weight.astype(np.float32) + lora.scale * change).astype(weight.dtype)
            yield f"{path}.weight", weight
            if (bias := getattr(module, "bias", None)) is not None:
                yield f"{path}.bias", fetch(bias.get_value(), layer)


def fetch(array: jax.Array, layer: int | None) -> np.ndarray:
    """Bring a weight, or one layer of a stacked one, to the host."""
    if layer is None:
        return np.asarray(array)
    # On one CPU device this is a view, while a slice would be a copy.
    on_host = len(array.devices()) == 1 and next(iter(array.devices())).platform == "cpu"
    return np.asarray(array)[layer] if on_host else np.asarray(array[layer])


def _generation_config(model: Model, tokenizer: Any) -> dict[str, Any]:
    """The checkpoint's own, which must also stop at the end token that the model was trained to write."""
    generation = model.description.repository.read_optional_json("generation_config.json")
    stops = generation.get("eos_token_id", model.description.config.get("eos_token_id"))
    stops = [] if stops is None else np.atleast_1d(stops).tolist()
    if tokenizer is not None and tokenizer.eos_token_id not in (None, *stops):
        return {**generation, "eos_token_id": [*stops, tokenizer.eos_token_id]}
    return generation


def _drift(model: Model, folder: Path) -> float:
    repository = Repository(str(folder))
    copy = type(model)(describe(repository, model.task), model.runtime)
    load_weights(copy, open_weights(repository))
    architecture = model.description.architecture
    probe = np.random.default_rng(0).integers(architecture.vocab_size, size=(1, min(16, architecture.max_positions)))
    before, after = (np.asarray(each(probe)[0]) for each in (model, copy))
    return float(np.linalg.norm(after - before) / np.linalg.norm(before))
