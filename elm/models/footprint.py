"""The memory that a model's weights take on one device. The weights may be abstract."""

import math

import jax

from elm.layers.weights import named_weights, weight_sharding
from elm.models.base import Model
from elm.parallel.mesh import Layout


def shards(model: Model, layout: Layout) -> list[tuple[str, int, int]]:
    """List each array's weight name, its number of values on one device, and the bytes of each value."""
    return [
        (name, math.prod(weight_sharding(weight, layout).shard_shape(part.shape)), part.dtype.itemsize)
        for name, weight in named_weights(model)
        for part in jax.tree.leaves(weight)
    ]


def weight_bytes(model: Model, layout: Layout) -> int:
    return sum(count * size for _, count, size in shards(model, layout))
