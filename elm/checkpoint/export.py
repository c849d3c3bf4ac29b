"""Write a model as a Hugging Face folder, with any adapter merged in."""

from collections import deque
from collections.abc import Collection, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from types import MappingProxyType
from typing import Any

import jax
import numpy as np

from elm.checkpoint.load import load_weights
from elm.checkpoint.names import Renamed, with_stored_head
from elm.checkpoint.quantized import CODES, CONFIG_KEY, SCALES, plan_to_json, stored_plan
from elm.checkpoint.source import INDEX_FILE, WEIGHTS_FILE, open_weights
from elm.checkpoint.writer import write_json, write_weights
from elm.console import warn
from elm.errors import CheckpointError
from elm.hub import Repository
from elm.models.base import Model
from elm.models.description import describe
from elm.models.lora import adapted_parts
from elm.models.quantizer import Plan, apply_plan, plan_of
from elm.ops.stored import dense
from elm.parallel.hosts import is_primary, shared_draft, to_host, wait_for_all
from elm.quant.packed import Packed, pack

# The largest relative distance between the logits before and after. Only merging or unpacking causes any.
_TOLERANCE = {4: 1e-3, 2: 0.1}
_POOLING_FILES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")


def export_model(
    model: Model,
    tokenizer: Any,
    folder: Path,
    *,
    replace: bool = False,
    packed: bool = True,
    stop_ids: Collection[int] = (),
) -> float:
    """Write the folder atomically, read it back, and return how far its logits are from the model's.

    Quantized layers stay packed, or with `packed=False` are written as the values that they stand for.
    """
    plan = plan_of(model) if packed else {}
    config = {key: value for key, value in model.description.config.items() if key not in ("torch_dtype", CONFIG_KEY)}
    config |= _task_config(model, tokenizer)
    config |= {"dtype": model.runtime.param_dtype.name} | ({CONFIG_KEY: plan_to_json(plan)} if plan else {})
    tolerance = _TOLERANCE[min(model.runtime.dtype.itemsize, model.runtime.param_dtype.itemsize)]
    with shared_draft(folder, replace=replace) as draft:
        tensors = chain(model_tensors(model, plan), _unused_pooler(model))
        if is_primary():
            write_weights(draft, tensors)
            write_json(draft / "config.json", config)
            if model.task == "embedding":
                _copy_pooling(model.description.repository, draft)
            if model.task in ("causal-lm", "seq2seq") and (
                generation := _generation_config(model, tokenizer, stop_ids)
            ):
                write_json(draft / "generation_config.json", generation)
            if tokenizer is not None:
                tokenizer.save_pretrained(draft)
        else:
            deque(tensors, maxlen=0)  # Each tensor is gathered from all hosts.
        wait_for_all()
        drift = _drift(model, draft)
        if plan and adapted_parts(model):
            warn(f"The adapter was merged into the quantized base and rounded again. Logits moved by {drift:.2%}.")
        elif not drift <= tolerance:
            raise CheckpointError(f"{folder} was not written: read back, its logits were off by {drift:.2%}.")
    return drift


def model_tensors(model: Model, packed: Plan = MappingProxyType({})) -> Iterator[tuple[str, np.ndarray]]:
    """The weights that the model computes with, by Hugging Face name. Only those in `packed` come as codes."""
    dtype = model.runtime.param_dtype
    for part in model.parts():
        module = part.module
        for place, path in part.places():
            weight = _effective_weight(module, place)
            if path in packed:
                weight = weight if isinstance(weight, Packed) else pack(weight, packed[path])
                yield f"{path}.weight{CODES}", np.asarray(weight.codes)
                yield f"{path}.weight{SCALES}", np.asarray(weight.scales)
            else:
                values = np.asarray(dense(weight)).astype(dtype, copy=False)
                yield f"{path}.weight", values.T if getattr(module, "transposed", False) else values
            if (bias := getattr(module, "bias", None)) is not None:
                yield f"{path}.bias", fetch(bias.get_value(), place).astype(dtype, copy=False)


def _effective_weight(module: Any, place: tuple[int, ...]) -> Any:
    weight = jax.tree.map(partial(fetch, place=place), module.weight.get_value())
    if (scheme := getattr(module, "simulated", None)) is not None:
        weight = pack(weight, scheme)
    if (lora := getattr(module, "lora", None)) is None:
        return weight
    change = fetch(lora.b.get_value(), place) @ fetch(lora.a.get_value(), place)
    return np.asarray(dense(weight), np.float32) + lora.scale * change


def fetch(array: jax.Array, place: tuple[int, ...]) -> np.ndarray:
    """Bring a weight, or one layer or expert of a stacked one, to the host."""
    if not place:
        return to_host(array)
    # On one CPU device this is a view, while a slice would be a copy.
    on_host = len(array.devices()) == 1 and next(iter(array.devices())).platform == "cpu"
    return np.asarray(array)[place] if on_host else to_host(array[place])


def _task_config(model: Model, tokenizer: Any) -> dict[str, Any]:
    description = model.description
    config: dict[str, Any] = {"architectures": [description.family.classes[model.task]]}
    if labels := description.labels:
        config |= {"id2label": dict(enumerate(labels)), "label2id": {name: at for at, name in enumerate(labels)}}
        config |= dict.fromkeys(description.config.keys() & {"num_labels", "_num_labels"}, len(labels))
        if len(labels) != len(description.config.get("id2label") or labels):
            config["problem_type"] = None
        # transformers finds a decoder's last token by this id, and refuses a batch without it.
        if description.architecture.causal and tokenizer is not None and description.config.get("pad_token_id") is None:
            config["pad_token_id"] = (
                tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
            )
    return config


def _unused_pooler(model: Model) -> Iterator[tuple[str, np.ndarray]]:
    """No embedding depends on it, but transformers would report it as missing."""
    description = model.description
    if model.task == "embedding" and {WEIGHTS_FILE, INDEX_FILE} & description.repository.files:
        source = Renamed(open_weights(description.repository), description, ["pooler.dense"])
        for name in sorted(source.tensors.keys() & {"pooler.dense.weight", "pooler.dense.bias"}):
            yield name, source.read(name).astype(model.runtime.param_dtype)


def _copy_pooling(repository: Repository, folder: Path) -> None:
    for file in repository.files:
        if file in _POOLING_FILES or file.endswith("_Pooling/config.json"):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            write_json(folder / file, repository.read_json(file))


def _generation_config(model: Model, tokenizer: Any, stop_ids: Collection[int]) -> dict[str, Any]:
    """The checkpoint's own, which must also stop at the end tokens that the model was trained to write."""
    generation = model.description.repository.read_optional_json("generation_config.json")
    stops = generation.get("eos_token_id", model.description.config.get("eos_token_id"))
    stops = [] if stops is None else np.atleast_1d(stops).tolist()
    ends = [] if tokenizer is None or tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    if added := sorted({*stop_ids, *ends} - {*stops}):
        return {**generation, "eos_token_id": [*stops, *added]}
    return generation


def _drift(model: Model, folder: Path) -> float:
    repository = Repository(str(folder))
    source = open_weights(repository)
    copy = type(model)(with_stored_head(describe(repository, model.task), source), model.runtime)
    apply_plan(copy, stored_plan(copy.description))
    load_weights(copy, source)
    architecture = model.description.architecture
    # A reward model has one logit in a row, which may by chance be near 0.
    shape = 8 if model.description.labels else 1, min(16, architecture.max_positions)
    probe = np.random.default_rng(0).integers(architecture.vocab_size, size=shape)
    target = {"decoder_input_ids": probe} if model.task == "seq2seq" else {}
    before, after = (to_host(each(probe, **target)[0]) for each in (model, copy))
    return float(np.linalg.norm(after - before) / np.linalg.norm(before))
