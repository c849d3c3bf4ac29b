"""Recurrent state in the engine: one entry of a pool for each sequence."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int


class SlotCache(NamedTuple):
    """The pools, and the sequences of one step. Those in use come first."""

    pools: tuple[Array, ...]
    """Each is [layers, slots, ...]."""
    read_slots: Int[Array, "seqs"]
    """-1 for a sequence that begins. After a snapshot, which must stay as it is, another slot is written."""
    write_slots: Int[Array, "seqs"]
    commit_lengths: Int[Array, "seqs"]
    """How many of this step's tokens enter the stored state. Draft tokens do not, since it cannot be rewound."""
    query_starts: Int[Array, "seqs+1"]


def read_state(pool: Array, layer: Int[Array, ""], slots: Int[Array, "..."]) -> Array:
    """Zeros where the slot is -1."""

    def read() -> Array:
        states = pool.at[layer, slots.clip(0)].get(mode="promise_in_bounds")
        return jnp.where((slots >= 0).reshape(slots.shape + (1,) * (pool.ndim - 2)), states, 0)

    # The branch keeps XLA from fusing the read into its users. It would then copy the pool before each write.
    return jax.lax.cond((slots >= 0).any(), read, lambda: jnp.zeros(slots.shape + pool.shape[2:], pool.dtype))
