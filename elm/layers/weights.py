"""Weights begin as shapes with logical axes. A checkpoint, or `initialize`, fills them in later."""

import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding

from elm.ops.stored import dividing_shape
from elm.parallel.layout import Axes, Layout

# A number is the deviation of a normal distribution. "fan_in" is uniform within ±1/√inputs.
Start = Literal["zeros", "ones", "fan_in"] | float


def declare(shape: tuple[int, ...], dtype: Any, axes: Axes, start: Start, kind: type = nnx.Param) -> nnx.Param:
    """`axes` name the last dimensions. In a layer stack one more dimension comes before them."""
    return kind(jax.ShapeDtypeStruct(shape, dtype), axes=axes, start=start)


def is_stacked(weight: nnx.Variable) -> bool:
    return len(weight.get_value().shape) > len(weight.axes)


def stack_shape(weight: nnx.Variable) -> tuple[int, ...]:
    """The dimensions, of layers and experts, along which a checkpoint has one tensor for each place."""
    return weight.get_value().shape[: is_stacked(weight) + ("experts" in weight.axes)]


def weight_sharding(weight: nnx.Variable, layout: Layout) -> NamedSharding:
    """A packed weight's codes and scales both take it."""
    axes = ("layers", *weight.axes) if is_stacked(weight) else weight.axes
    return layout.weight_sharding(axes, dividing_shape(weight.get_value()))


def named_weights(module: nnx.Module) -> Iterator[tuple[str, nnx.Param]]:
    for path, node in nnx.iter_graph(module):
        if isinstance(node, nnx.Param):
            yield ".".join(map(str, path)), node


def initialize(module: nnx.Module, layout: Layout, seed: int) -> None:
    """Give random values to each weight that has none. They depend on the seed and its name, not on the mesh."""
    for name, weight in named_weights(module):
        if isinstance(value := weight.get_value(), jax.ShapeDtypeStruct):
            key = jax.random.fold_in(jax.random.key(seed), zlib.crc32(name.encode()))
            draw = partial(_draw, shape=value.shape, dtype=value.dtype, start=weight.start)
            weight.set_value(jax.jit(draw, out_shardings=weight_sharding(weight, layout))(key))


def _draw(key: jax.Array, shape: tuple[int, ...], dtype: Any, start: Start) -> jax.Array:
    if start == "fan_in":
        return (jax.random.uniform(key, shape, minval=-1) * shape[-1] ** -0.5).astype(dtype)
    if isinstance(start, str):
        return jnp.full(shape, start == "ones", dtype)
    return (jax.random.normal(key, shape) * start).astype(dtype)
