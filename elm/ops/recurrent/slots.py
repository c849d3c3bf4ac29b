"""The engine's recurrent state, which has a slot for each sequence, and the causal convolution that uses it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from elm.ops.common import Ids, locate_tokens


class SlotCache(NamedTuple):
    """The pools, and the sequences of one step. Those in use come first."""

    pools: tuple[Array, ...]
    """Each is [layers, slots, ...]."""
    read_slots: Int[Array, "seqs"]
    """The slot to read, or -1 for a new sequence. A snapshot must not change, so another slot is written."""
    write_slots: Int[Array, "seqs"]
    commit_lengths: Int[Array, "seqs"]
    """How many of this step's tokens enter the stored state. Draft tokens do not, since it cannot be rewound."""
    query_starts: Int[Array, "seqs+1"]


def read_state(pool: Array, layer: Int[Array, ""], slots: Int[Array, "..."]) -> Array:
    """Read the states in `slots`, with zeros where the slot is -1."""

    def read() -> Array:
        states = pool.at[layer, slots.clip(0)].get(mode="promise_in_bounds")
        return jnp.where((slots >= 0).reshape(slots.shape + (1,) * (pool.ndim - 2)), states, 0)

    def in_a_branch() -> Array:
        return jax.lax.cond((slots >= 0).any(), read, lambda: jnp.zeros(slots.shape + pool.shape[2:], pool.dtype))

    # If XLA fused the read into its users, it would copy the pool before each write. On a CPU it ignores a barrier.
    return jax.lax.platform_dependent(cpu=in_a_branch, default=lambda: jax.lax.optimization_barrier(read()))


def causal_conv(
    x: Float[Array, "batch seq channels"], weight: Float[Array, "channels taps"], segment_ids: Ids
) -> Float[Array, "batch seq channels"]:
    """Convolve each channel within each segment. The last tap of `weight` multiplies the current token."""
    length, taps = x.shape[1], weight.shape[1]
    padded = jnp.pad(x, ((0, 0), (taps - 1, 0), (0, 0)))
    padded_ids = jnp.pad(segment_ids, ((0, 0), (taps - 1, 0)))
    output = x * weight[:, -1]
    for tap in range(taps - 1):
        same = padded_ids[:, tap : tap + length] == segment_ids
        output += jnp.where(same[..., None], padded[:, tap : tap + length], 0) * weight[:, tap]
    return output


def causal_conv_in_slots(
    x: Float[Array, "tokens channels"],
    weight: Float[Array, "channels taps"],
    pool: Float[Array, "layers slots taps-1 channels"],
    cache: SlotCache,
    layer: Int[Array, ""],
) -> tuple[Float[Array, "tokens channels"], Array]:
    """Convolve one step of the engine. `pool` holds each sequence's last inputs, and is returned updated."""
    count, kept = len(x), pool.shape[2]
    lengths = jnp.diff(cache.query_starts)
    history = read_state(pool, layer, cache.read_slots)
    rows = jnp.concatenate([x, history.reshape(-1, x.shape[1])])

    def inputs_at(seqs: Array, offsets: Array) -> Array:
        """Offsets count from a sequence's first token in this step, so negative ones lie in its history."""
        return rows[jnp.where(offsets >= 0, cache.query_starts[seqs] + offsets, count + (seqs + 1) * kept + offsets)]

    seqs, offsets = locate_tokens(cache.query_starts, lengths, count)
    output = x * weight[:, -1]
    for tap in range(kept):
        output += inputs_at(seqs, offsets.clip(0) - kept + tap) * weight[:, tap]
    output = jnp.where(offsets[:, None] >= 0, output, 0)
    new = inputs_at(jnp.arange(len(lengths))[:, None], cache.commit_lengths[:, None] + jnp.arange(-kept, 0))
    return output, pool.at[layer, jnp.where(lengths > 0, cache.write_slots, pool.shape[1])].set(new, mode="drop")
