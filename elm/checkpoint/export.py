"""Write a model as a Hugging Face folder, with any adapter merged in."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

import jax
import numpy as np

from elm.checkpoint.load import load_weights
from elm.checkpoint.quantized import CODES, CONFIG_KEY, SCALES, plan_to_json, stored_plan
from elm.checkpoint.source import open_weights
from elm.checkpoint.writer import write_json, write_weights
from elm.console import warn
from elm.errors import CheckpointError
from elm.files import atomic_folder
from elm.hub import Repository
from elm.models.base import Model
from elm.models.description import describe
from elm.models.lora import adapted_parts
from elm.models.quantizer import Plan, apply_plan, plan_of
from elm.ops.stored import dense
from elm.quant.packed import Packed, pack

# The largest relative distance between the logits before and after. Only merging or unpacking causes any.
_TOLERANCE = {4: 1e-3, 2: 0.1}


def export_model(model: Model, tokenizer: Any, folder: Path, *, replace: bool = False, packed: bool = True) -> float:
    """Write the folder atomically, read it back, and return how far its logits are from the model's.

    Quantized layers stay packed, or with `packed=False` are written as the values that they stand for.
    """
    plan = plan_of(model) if packed else {}
    config = {key: value for key, value in model.description.config.items() if key not in ("torch_dtype", CONFIG_KEY)}
    config |= {"dtype": model.runtime.param_dtype.name} | ({CONFIG_KEY: plan_to_json(plan)} if plan else {})
    tolerance = _TOLERANCE[min(model.runtime.dtype.itemsize, model.runtime.param_dtype.itemsize)]
    with atomic_folder(folder, replace=replace) as draft:
        write_weights(draft, model_tensors(model, plan))
        write_json(draft / "config.json", config)
        if generation := _generation_config(model, tokenizer):
            write_json(draft / "generation_config.json", generation)
        if tokenizer is not None:
            tokenizer.save_pretrained(draft)
        drift = _drift(model, draft)
        if plan and adapted_parts(model):
            warn(f"The adapter was merged into the quantized base and rounded again. Logits moved by {drift:.2%}.")
        elif not drift <= tolerance:
            raise CheckpointError(f"{folder} was not written: read back, its logits were off by {drift:.2%}.")
    return drift


def model_tensors(model: Model, packed: Plan = MappingProxyType({})) -> Iterator[tuple[str, np.ndarray]]:
    """The weights that the model computes with, by Hugging Face name. Only those in `packed` come as codes."""
    for module, paths, span in model.parts():
        for at, path in enumerate(paths):
            layer = None if span is None else at
            weight = _effective_weight(module, layer)
            if path in packed:
                weight = weight if isinstance(weight, Packed) else pack(weight, packed[path])
                yield f"{path}.weight{CODES}", np.asarray(weight.codes)
                yield f"{path}.weight{SCALES}", np.asarray(weight.scales)
            else:
                yield f"{path}.weight", np.asarray(dense(weight)).astype(model.runtime.param_dtype, copy=False)
            if (bias := getattr(module, "bias", None)) is not None:
                yield f"{path}.bias", fetch(bias.get_value(), layer)


def _effective_weight(module: Any, layer: int | None) -> Any:
    weight = jax.tree.map(partial(fetch, layer=layer), module.weight.get_value())
    if (scheme := getattr(module, "simulated", None)) is not None:
        weight = pack(weight, scheme)
    if (lora := getattr(module, "lora", None)) is None:
        return weight
    change = fetch(lora.b.get_value(), layer) @ fetch(lora.a.get_value(), layer)
    return np.asarray(dense(weight), np.float32) + lora.scale * change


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
    apply_plan(copy, stored_plan(copy.description))
    load_weights(copy, open_weights(repository))
    architecture = model.description.architecture
    probe = np.random.default_rng(0).integers(architecture.vocab_size, size=(1, min(16, architecture.max_positions)))
    before, after = (np.asarray(each(probe)[0]) for each in (model, copy))
    return float(np.linalg.norm(after - before) / np.linalg.norm(before))
