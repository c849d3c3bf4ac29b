"""The CPU kernel, which reads only the adapters that the tokens name."""

import jax
from jax import Array

from elm.ops.multi_lora.factors import JoinedFactors
from elm.ops.native.library import kernel


def add(y: Array, x: Array, ids: Array, factors: JoinedFactors) -> Array:
    call = kernel("multi_lora", jax.ShapeDtypeStruct(y.shape, y.dtype), input_output_aliases={6: 0})
    return call(factors.a.stack, factors.b.stack, x, factors.starts, factors.a.layer, ids, y)
