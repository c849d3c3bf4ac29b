"""The one way that elm multiplies in XLA."""

import jax.numpy as jnp
from jax import Array


def contract(spec: str, a: Array, b: Array, precision: str) -> Array:
    """An einsum with fp32 sums. On a CPU nothing else reaches the bf16 units."""
    return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=jnp.float32)
