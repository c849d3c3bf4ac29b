"""The frozen models that an objective uses. Each runs on its own mesh, before the compiled step."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from elm.config import TrainerConfig
from elm.data import Batch
from elm.layers.inputs import Inputs, Patches
from elm.layers.linear import Matrix
from elm.layers.weights import named_weights, place_abstract, weight_sharding
from elm.models.base import Model, shallow_copy
from elm.models.image_models import with_image_arrays
from elm.models.transformer import CausalLM, VocabularyHead, token_log_probs
from elm.parallel.hosts import to_host
from elm.parallel.mesh import Layout
from elm.rewards.scoring import Rewards, SampledAnswer
from elm.train.microbatches import examples_per_microbatch

DeviceBatch = dict[str, Array]
# The batch's key for each field of `Inputs`.
_INPUT_KEYS = ("input_ids", *Inputs._fields[1:])


Rollout = Callable[[Model, list[list[int]], list[int]], list[SampledAnswer]]
"""Takes the model, prompts and their seeds, and returns a group of answers for each prompt, in one list."""


@dataclass(frozen=True)
class AuxiliaryModels:
    """An objective gets those that it names in `Objective.needs`."""

    reference: Any = None
    teacher: Any = None
    engine: Callable[[Model], Any] | None = None
    """Returns the task's engine, with the model's newest weights."""
    rollout: Rollout | None = None
    rewards: Rewards | None = None


def inputs_of(batch: DeviceBatch, prefix: str = "") -> Inputs:
    inputs = Inputs._make(batch.get(prefix + name) for name in _INPUT_KEYS)
    if f"{prefix}patch_pixels" not in batch:
        return inputs
    return inputs._replace(patches=Patches._make(batch[f"{prefix}patch_{name}"] for name in Patches._fields))


def log_probs_of(model: CausalLM, batch: DeviceBatch) -> Array:
    hidden = model.forward(inputs_of(batch)).hidden
    return token_log_probs(model, hidden, batch["input_ids"], batch["trained"])


def map_rows(
    function: Callable[[Any, DeviceBatch], Array], model: Model, batch: Batch, config: TrainerConfig, *, packed: bool
) -> np.ndarray:
    """Compute `function` for each row, a microbatch at a time. Microbatches of padding are skipped, and get zeros."""
    batch = with_image_arrays(model, batch)
    layout, (rows, length) = model.runtime.layout, batch["input_ids"].shape
    size = examples_per_microbatch(config, layout, length, packed=packed)
    inputs = {name: batch[name] for name in (*_INPUT_KEYS, "trained") if name in batch}
    parts = []
    for start in range(0, np.flatnonzero(batch["segment_ids"].any(1))[-1] + 1, size):
        part = {name: _pad_rows(array[start : start + size], size) for name, array in inputs.items()}
        parts.append(_run_replicated(function, model, {name: layout.put(x, "batch") for name, x in part.items()}))
    return _pad_rows(np.concatenate([to_host(part) for part in parts])[:rows], rows)


def _pad_rows(array: np.ndarray, rows: int) -> np.ndarray:
    return np.pad(array, [(0, rows - len(array))] + [(0, 0)] * (array.ndim - 1))


@partial(jax.jit, static_argnums=0)
def _run_replicated(function: Callable[[Any, DeviceBatch], Array], model: Model, batch: DeviceBatch) -> Array:
    result = function(model, batch)
    return model.runtime.layout.constrain(result, *[None] * result.ndim)


def without_adapter(model: Model) -> Model:
    """Return the model without LoRA factors and new token rows, on the same buffers. `modules_to_save` stay."""
    base = shallow_copy(model)
    for module in (part.module for part in base.parts() if isinstance(part.module, Matrix)):
        module.lora, module.token_rows = None, None
    return base


def head_on(layout: Layout, model: CausalLM) -> VocabularyHead:
    """Copy the model's `lm_head` for a program on another mesh."""
    head = jax.tree.map(lambda leaf: leaf, model.vocabulary_head())
    head.set_attributes(runtime=replace(model.runtime, layout=layout), raise_if_not_found=False)
    if isinstance(jax.tree.leaves(head)[0], jax.ShapeDtypeStruct):
        return place_abstract(head, layout)
    for _, weight in named_weights(head):
        weight.set_value(jax.device_put(weight.get_value(), weight_sharding(weight, layout)))
    return head
