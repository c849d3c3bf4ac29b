"""The forms in which a weight reaches a product."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from elm.quant.packed import Packed


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Indexed:
    """One layer of a stacked weight. A kernel reads it in place, where a slice would copy it for every token."""

    stack: Array | Packed
    layer: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stack.shape[1:]


Stored = Array | Packed | Indexed


def is_stored(node: Any) -> bool:
    return isinstance(node, Packed | Indexed)


def storage(weight: Stored) -> Array | Packed:
    return weight.stack if isinstance(weight, Indexed) else weight


def one_layer(weight: Stored) -> Array | Packed:
    return weight.stack[weight.layer] if isinstance(weight, Indexed) else weight


def dense(weight: Stored) -> Array:
    weight = one_layer(weight)
    return weight.dequantize() if isinstance(weight, Packed) else weight


def needs_xla(weight: Stored) -> bool:
    """The kernels compute a scale times a level from a table or a signed byte, and no other packed weight."""
    packed = storage(weight)
    if not isinstance(packed, Packed):
        return False
    form = packed.scheme.format
    return packed.scheme.zero_point or (form.levels is None and form.code_dtype != jnp.int8)


def with_fp32_scales(weight: Stored) -> Stored:
    """As the kernels read them. Narrower scales are widened for one layer, which copies that layer's codes."""
    packed = storage(weight)
    if not isinstance(packed, Packed) or packed.scheme.scale_dtype == "float32":
        return weight
    layer = packed[weight.layer] if isinstance(weight, Indexed) else packed
    return replace(layer, scales=layer.fp32_scales(), scheme=replace(layer.scheme, scale_dtype="float32"))


def dividing_shape(weight: Stored) -> tuple[int, ...]:
    """The weight's shape as far as splitting goes: a shard of a packed weight has whole blocks and whole bytes."""
    packed = storage(weight)
    if not isinstance(packed, Packed):
        return weight.shape
    whole = not packed.padding and packed.scheme.block_size * packed.scheme.format.bits % 8 == 0
    return *weight.shape[:-1], packed.scales.shape[-1] if whole else 1
