"""A model's weights by name, and which of them train."""

from typing import Any

from flax import nnx

from elm.config import TrainerConfig
from elm.layers.weights import Buffer, Saved, named_weights
from elm.models.base import Model, shallow_copy
from elm.parallel.mesh import Axes

Weights = dict[str, Any]


def weights_of(model: Model) -> Weights:
    return {name: weight.get_value() for name, weight in named_weights(model)}


def assign(model: Model, weights: Weights) -> Model:
    for name, weight in named_weights(model):
        if name in weights:
            weight.set_value(weights[name])
    return model


def with_weights(model: Model, weights: Weights) -> Model:
    """Return a copy of the model's structure that holds `weights` instead of its current ones."""
    return assign(shallow_copy(model), weights)


def trained_axes(model: Model, config: TrainerConfig) -> dict[str, Axes]:
    """Return the names and logical axes of the trainable weights. A classifier's head trains under LoRA too."""
    kind = nnx.Param if config.lora is None else (nnx.LoRAParam, Saved)
    head = model.description.task.head
    return {
        name: weight.axes
        for name, weight in named_weights(model)
        if not isinstance(weight, Buffer) and not model.is_frozen(name)
        if isinstance(weight, kind) or name.partition(".")[0] in head
    }
