"""Weights begin as shapes with logical axes. A checkpoint, or `initialize`, fills them in later."""

from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeVar

import jax
from flax import nnx
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from elm.ops.matmul.stored import dividing_shape
from elm.parallel.mesh import Axes, Layout

Module = TypeVar("Module", bound=nnx.Module)


class Constant(NamedTuple):
    value: float


# A number is the deviation of a normal distribution. "fan_in" is uniform within ±1/√inputs.
# "log_rates" are the logarithms of rates of decay, uniform from 1 to 16.
Start = Literal["zeros", "ones", "fan_in", "log_rates"] | float | Constant


class Buffer(nnx.Param):
    """A weight that checkpoints hold and training leaves alone."""


class Frozen(Buffer):
    """A buffer that transformers counts among the parameters, or a weight that `trainer.frozen` names."""


class Saved(nnx.Param):
    """A weight that the adapter holds whole, and that trains beside it. It is never quantized."""


class SavedBuffer(Saved, Buffer):
    """A weight that the adapter holds whole, and that does not train."""


class FrozenLoraParam(nnx.LoRAParam, Buffer):
    """A loaded adapter's weight in a layer that is frozen."""


def declare(shape: tuple[int, ...], dtype: DTypeLike, axes: Axes, start: Start, kind: type = nnx.Param) -> nnx.Param:
    """Make an abstract weight. `axes` name its last dimensions, and a layer stack adds one before them."""
    return kind(jax.ShapeDtypeStruct(shape, dtype), axes=axes, start=start)


def is_stacked(weight: nnx.Variable) -> bool:
    return len(weight.get_value().shape) > len(weight.axes)


def stack_shape(weight: nnx.Variable) -> tuple[int, ...]:
    """Return the dimensions, of layers and experts, along which a checkpoint has one tensor for each index."""
    return weight.get_value().shape[: is_stacked(weight) + ("experts" in weight.axes)]


def weight_sharding(weight: nnx.Variable, layout: Layout) -> NamedSharding:
    """Return a weight's sharding, which a packed weight's codes and scales share."""
    axes = ("layers", *weight.axes) if is_stacked(weight) else weight.axes
    return layout.weight_sharding(axes, dividing_shape(weight.get_value()))


def place_abstract(module: Module, layout: Layout) -> Module:
    """Give abstract weights their shardings, so that programs can be compiled for them."""
    for _, weight in named_weights(module):
        sharding = weight_sharding(weight, layout)
        weight.set_value(jax.tree.map(lambda part, s=sharding: part.update(sharding=s), weight.get_value()))
    return module


def named_weights(module: nnx.Module) -> Iterator[tuple[str, nnx.Param]]:
    for path, node in nnx.iter_graph(module):
        if isinstance(node, nnx.Param):
            yield ".".join(map(str, path)), node


def retype(module: nnx.Module, attribute: str, kind: type) -> None:
    """Change a weight's `Variable` class, and keep its value and metadata."""
    old = getattr(module, attribute)
    setattr(module, attribute, kind(old.get_value(), axes=old.axes, start=old.start))
