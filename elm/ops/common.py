"""Shapes and small array functions that the operations share."""

from typing import Any, TypeVar

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

T = TypeVar("T")
Hidden = Float[Array, "batch seq embed"]
Ids = Int[Array, "batch seq"]
"""An integer for each token, such as its id, its position or its segment."""
TokenMask = Bool[Array, "batch seq"]
StepHeads = Float[Array, "tokens heads dim"]
"""The queries or the attention outputs of one step of the engine."""
Ref = Any
"""A buffer inside a Pallas kernel. Its class differs between back ends and versions of JAX."""


def contract(spec: str, a: Array, b: Array, precision: str, dtype: DTypeLike = jnp.float32) -> Array:
    """Compute an einsum with fp32 sums, rounded to `dtype`. On a CPU only this form reaches the bf16 units."""
    return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=dtype)


def locate_tokens(
    query_starts: Int[Array, "seqs+1"], lengths: Int[Array, "seqs"], count: int
) -> tuple[Int[Array, "tokens"], Int[Array, "tokens"]]:
    """Return each token's sequence and position, which is -1 for padding. `lengths` include this step's tokens."""
    tokens, ends = jnp.arange(count), query_starts[1:]
    seqs = (tokens[:, None] >= ends[:-1]).sum(-1)
    return seqs, jnp.where(tokens < ends[-1], lengths[seqs] - ends[seqs] + tokens, -1)


def starts(sizes: Array, axis: int = 0) -> Array:
    """Return the offsets of consecutive runs: an exclusive cumulative sum."""
    return sizes.cumsum(axis) - sizes
