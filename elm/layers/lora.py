"""Low-rank adapters."""

from dataclasses import dataclass, replace
from itertools import count
from typing import TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, UInt32

from elm.layers.inputs import Inputs
from elm.layers.weights import declare
from elm.ops.matmul.products import matmul
from elm.ops.matmul.stored import dense
from elm.ops.residuals import keep
from elm.ops.runtime import Runtime

Module = TypeVar("Module")


class Lora(nnx.Module):
    """Adds `scale * b @ a` to a linear layer's weight. It is kept in fp32, whatever the weight is."""

    def __init__(self, weight: nnx.Variable, rank: int, scale: float) -> None:
        *stack, outputs, inputs = weight.get_value().shape
        output_axis, input_axis = weight.axes
        self.scale = scale
        self.dropout = 0.0
        self.a = declare((*stack, rank, inputs), jnp.float32, (None, input_axis), "fan_in", nnx.LoRAParam)
        self.b = declare((*stack, outputs, rank), jnp.float32, (output_axis, None), "zeros", nnx.LoRAParam)

    @jax.named_scope("lora")
    def __call__(self, x: Float[Array, "... in"], runtime: Runtime) -> Float[Array, "... out"]:
        inner = keep(matmul(x, [self.a.get_value()], self.a.axes, runtime)[0] * self.scale, runtime.dtype)
        return matmul(inner, [self.b.get_value()], self.b.axes, runtime)[0]

    def delta(self) -> Float[Array, "out in"]:
        return self.scale * jnp.matmul(dense(self.b.get_value()), dense(self.a.get_value()), precision="highest")


@dataclass(frozen=True)
class _MaskedLora:
    """An adapter whose input is zeroed for the base's tokens, and by dropout."""

    lora: Lora
    adapter_ids: Int[Array, "batch seq"] | None
    keys: UInt32[Array, "batch 2"] | None
    place: Int[Array, ""]

    def __call__(self, x: Float[Array, "batch seq in"], runtime: Runtime) -> Float[Array, "batch seq out"]:
        if self.adapter_ids is not None:
            x = jnp.where(self.adapter_ids[..., None] > 0, x, 0)
        if self.keys is not None and (rate := self.lora.dropout):

            def draw(words: Array) -> Array:
                key = jax.random.fold_in(jax.random.wrap_key_data(words, impl="threefry2x32"), self.place)
                return jax.random.bernoulli(key, 1 - rate, x.shape[1:])

            x = jnp.where(jax.vmap(draw)(self.keys), x / (1 - rate), 0)
        return self.lora(x, runtime)


def for_chunk(module: Module, number: Int[Array, ""]) -> Module:
    """The module for one chunk of a sequence, with dropout draws of its own."""

    def moved(node: object) -> object:
        return replace(node, place=node.place + (number << 20)) if isinstance(node, _MaskedLora) else node

    return jax.tree.map(moved, module)


def with_inputs(block: Module, inputs: Inputs, layer: Int[Array, ""]) -> Module:
    """The block, with adapters that follow the inputs' `adapter_ids` and `dropout_keys`."""
    if inputs.adapter_ids is None and inputs.dropout_keys is None:
        return block
    numbers = count()

    def masked(node: object) -> object:
        if not isinstance(node, Lora):
            return node
        return _MaskedLora(node, inputs.adapter_ids, inputs.dropout_keys, (layer << 10) + next(numbers))

    return jax.tree.map(masked, block, is_leaf=lambda node: isinstance(node, Lora))
