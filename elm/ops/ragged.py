"""A step of the engine holds the tokens of several sequences in one flat row."""

import jax.numpy as jnp
from jaxtyping import Array, Int


def locate_tokens(
    query_starts: Int[Array, "seqs+1"], lengths: Int[Array, "seqs"], count: int
) -> tuple[Int[Array, "tokens"], Int[Array, "tokens"]]:
    """Each token's sequence, and its position there. `lengths` count this step's tokens. Padding has position -1."""
    tokens, ends = jnp.arange(count), query_starts[1:]
    seqs = (tokens[:, None] >= ends[:-1]).sum(-1)
    return seqs, jnp.where(tokens < ends[-1], lengths[seqs] - ends[seqs] + tokens, -1)
