"""A rough count of the bytes that training takes on one device, to decide on recomputation."""

import math

import jax

from elm.config import TrainerConfig
from elm.layers.weights import named_weights, weight_sharding
from elm.models.base import Model
from elm.train.passes import examples_per_pass
from elm.train.state import trained_axes

_MOMENTS = {"adamw": 2, "lion": 1, "muon": 1, "adafactor": 0}


def state_bytes(model: Model, config: TrainerConfig) -> int:
    """Weights, two sets of gradients (one pass's and their sum) and the optimizer's moments."""
    trained = trained_axes(model, adapters_only=config.lora is not None)
    total = 0
    for name, weight in named_weights(model):
        sharding = weight_sharding(weight, model.runtime.layout)
        extra = 4 * (2 + _MOMENTS[config.optimizer]) if name in trained else 0
        for part in jax.tree.leaves(weight):
            total += math.prod(sharding.shard_shape(part.shape)) * (part.dtype.itemsize + extra)
    return total


def activation_bytes(model: Model, config: TrainerConfig, rows_per_example: int) -> int:
    """What one pass keeps for its backward half, when nothing is recomputed."""
    architecture, runtime = model.description.architecture, model.runtime
    example_tokens = rows_per_example * config.max_length
    tokens = examples_per_pass(config, runtime.layout, example_tokens) * example_tokens // runtime.layout.ways("batch")
    split = 3 * architecture.mlp_size + 2 * (architecture.heads + architecture.kv_heads) * architecture.head_size
    if runtime.attention == "vanilla":
        split += 3 * architecture.heads * config.max_length
    per_token = 6 * architecture.hidden_size + split // runtime.layout.ways("heads")
    return len(architecture.layers) * tokens * per_token * runtime.dtype.itemsize
