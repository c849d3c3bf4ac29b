"""The one way that elm multiplies in XLA."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike


def contract(spec: str, a: Array, b: Array, precision: str, dtype: DTypeLike = jnp.float32) -> Array:
    """An einsum with fp32 sums, which are rounded to `dtype`. On a CPU nothing else reaches the bf16 units."""
    return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=dtype)
