"""Gated linear attention for one head: a token at a time, which defines it, and a chunk at a time, which is fast.

The state is a matrix that decays, and then gains `outer(k, v)`. That is Mamba2 (Dao and Gu, 2024). With `beta` it is
the gated delta rule (Yang et al., 2024): what the state already recalls for `k` is first taken out of `v`.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

State = Float[Array, "key value"]
# The state lives through a whole sequence, so the coarse products of an accelerator's default would add up.
_dot = partial(jnp.matmul, precision="highest")


class Gated(NamedTuple):
    """The inputs, in fp32. A token that is all zeros leaves the state as it is."""

    q: Float[Array, "... key"]
    k: Float[Array, "... key"]
    v: Float[Array, "... value"]
    log_decay: Float[Array, "..."] | Float[Array, "... key"]
    beta: Float[Array, "..."] | None = None


def step(token: Gated, state: State) -> tuple[Float[Array, "value"], State]:
    state = state * jnp.exp(token.log_decay)[..., None]
    written = token.v if token.beta is None else token.beta * (token.v - (token.k[:, None] * state).sum(0))
    state += token.k[:, None] * written
    return (token.q[:, None] * state).sum(0), state


class RecurrentChunk(NamedTuple):
    """All of a chunk that does not depend on the state before it."""

    values: Float[Array, "chunk value"]
    recall: Float[Array, "chunk key"] | None
    """`recall @ state` is subtracted from `values`. None without the delta rule."""
    queries: Float[Array, "chunk key"]
    scores: Float[Array, "chunk chunk"]
    keys: Float[Array, "chunk key"]
    decay: Float[Array, "#key 1"]


def prepare(tokens: Gated, restarts: Bool[Array, "chunk"]) -> RecurrentChunk:
    """The state is zero before each token that `restarts`."""
    q, k, v, log_decay, beta = tokens
    run = restarts.cumsum()
    sees = jnp.tril(run[:, None] == run)
    # Summed within each run alone, so that not even a rounding error crosses from one example to the next.
    total = _dot(sees.astype(log_decay.dtype), log_decay.reshape(len(q), -1))
    decays = jnp.exp(jnp.where(sees[..., None], total[:, None] - total, -jnp.inf))
    from_state = jnp.where(run[:, None] == 0, jnp.exp(total), 0)

    def scores(x: Array) -> Array:
        return _dot(x, k.T) * decays[..., 0] if log_decay.ndim == 1 else (x[:, None] * k * decays).sum(-1)

    recall = None
    if beta is not None:
        solve = _unit_lower_inverse(jnp.tril(beta[:, None] * scores(k), -1)) * beta
        v, recall = _dot(solve, v), _dot(solve, k * from_state)
    return RecurrentChunk(v, recall, q * from_state, scores(q), k * decays[-1], from_state[-1, :, None])


def advance(chunk: RecurrentChunk, state: State) -> tuple[Float[Array, "chunk value"], State]:
    written = chunk.values if chunk.recall is None else chunk.values - _dot(chunk.recall, state)
    output = _dot(chunk.queries, state) + _dot(chunk.scores, written)
    return output, state * chunk.decay + _dot(chunk.keys.T, written)


@jax.custom_vjp
def _unit_lower_inverse(lower: Float[Array, "chunk chunk"]) -> Float[Array, "chunk chunk"]:
    """The inverse of `I + lower`, by doubling diagonal blocks. A power series overflows when keys are similar."""
    rows, columns = np.indices(lower.shape)
    # The highest bit in which its row and column differ is the size of the blocks that an entry joins.
    joins = np.frexp(rows ^ columns)[1]
    inverse = jnp.eye(len(lower)) - jnp.where(joins == 1, lower, 0)
    for level in range(2, joins.max() + 1):
        inverse -= _dot(inverse, _dot(jnp.where(joins == level, lower, 0), inverse))
    return inverse


def _inverse_forward(lower: Array) -> tuple[Array, Array]:
    inverse = _unit_lower_inverse.fun(lower)
    return inverse, inverse


def _inverse_backward(inverse: Array, cotangent: Array) -> tuple[Array]:
    return (-_dot(inverse.T, _dot(cotangent, inverse.T)),)


_unit_lower_inverse.defvjp(_inverse_forward, _inverse_backward)
