"""The forms in which a weight reaches a product."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from elm.quant.packed import Packed, order_copies


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Indexed:
    """One layer of a stacked weight. A kernel reads it in place, where a slice would copy it for every token."""

    stack: Array | Packed
    layer: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stack.shape[1:]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sliced(Indexed):
    """One layer in training. The kernels still read the stack, so XLA drops `value`, which only takes the gradient."""

    value: Array | Packed


Stored = Array | Packed | Indexed


def is_stored(node: Any) -> bool:
    return isinstance(node, Packed | Indexed)


def storage(weight: Stored) -> Array | Packed:
    return weight.stack if isinstance(weight, Indexed) else weight


def in_place(weight: Stored) -> Stored:
    return Indexed(weight.stack, weight.layer) if isinstance(weight, Sliced) else weight


def one_layer(weight: Stored) -> Array | Packed:
    if isinstance(weight, Sliced):
        return weight.value
    return weight.stack[weight.layer] if isinstance(weight, Indexed) else weight


def dense(weight: Stored) -> Array:
    weight = one_layer(weight)
    return weight.dequantize() if isinstance(weight, Packed) else weight


def is_reordered(weight: Stored) -> bool:
    packed = storage(weight)
    return isinstance(packed, Packed) and packed.order is not None


def in_stored_order(x: Array, weight: Stored) -> tuple[Array, Stored]:
    """The same product, with the features of `x` in the order of the weight's codes."""
    packed = storage(weight)
    if not isinstance(packed, Packed) or packed.order is None:
        return x, weight
    plain = replace(packed, order=None)
    if isinstance(weight, Indexed):
        return jnp.take(x, packed.order[weight.layer, 0], axis=-1), Indexed(plain, weight.layer)
    return jnp.take(x, packed.order[0], axis=-1), plain


def dividing_shape(weight: Stored) -> tuple[int, ...]:
    """The shape that mesh axes must divide. A shard of a packed weight needs whole blocks and whole bytes."""
    packed = storage(weight)
    if not isinstance(packed, Packed):
        return weight.shape
    if packed.scheme.reordered:
        # A run of its codes meets inputs from all over the row, so only its rows are split.
        return *weight.shape[:-2], order_copies(weight.shape[-2]), 1
    whole = not packed.padding and packed.scheme.block_size * packed.scheme.format.bits % 8 == 0
    return *weight.shape[:-1], packed.scales.shape[-1] if whole else 1
