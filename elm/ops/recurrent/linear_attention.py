"""Gated linear attention over packed rows, for training, and over the engine's slots."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from elm.ops.recurrent import cpu
from elm.ops.recurrent.chunk import Gated, advance, prepare, step
from elm.ops.recurrent.slots import SlotCache, read_state
from elm.ops.residuals import keep
from elm.ops.runtime import Runtime

CHUNK = 64
# With a decay for each feature, a chunk's scores are no matrix product, and take memory for each feature.
SHORT_CHUNK = 16
_prepare_heads = jax.vmap(prepare, (1, None))
_advance_heads = jax.vmap(advance, out_axes=(1, 0))


def linear_attention(
    tokens: Gated, segment_ids: Int[Array, "batch seq"], runtime: Runtime
) -> Float[Array, "batch seq heads value"]:
    """`tokens` are [batch, seq, heads, ...]. The state restarts with each segment."""
    layout, length = runtime.layout, segment_ids.shape[1]
    size = min(_chunk_size(tokens), length)

    def in_chunks(x: Array) -> Array:
        x = jnp.pad(x, [(0, -length % size)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(-1, size, *x.shape[1:])

    def over_row(tokens: Gated, restarts: Array) -> Array:
        chunks = jax.vmap(_prepare_heads)(*jax.tree.map(in_chunks, (tokens, restarts)))
        state = jnp.zeros((*tokens.k.shape[1:], tokens.v.shape[-1]))
        _, outputs = jax.lax.scan(lambda state, chunk: _advance_heads(chunk, state)[::-1], state, chunks)
        return outputs.reshape(-1, *outputs.shape[2:])[:length]

    # The state passes along the whole row, so `sp` does not split it.
    split = layout.spec(("batch", None, "heads"), tokens.v.shape[:3])
    over_rows = cpu.over_rows if cpu.supports(tokens, runtime) else jax.vmap(over_row)
    restarts = jnp.diff(segment_ids, prepend=0) != 0
    output = layout.on_shards(over_rows, (split, PartitionSpec(split[0])), split)(tokens, restarts)
    return keep(output, runtime.dtype)


def linear_attention_in_slots(
    tokens: Gated, pool: Float[Array, "layers slots heads key value"], cache: SlotCache, layer: Array, runtime: Runtime
) -> tuple[Float[Array, "tokens heads value"], Array]:
    """For one step of the engine. `tokens` are [tokens, heads, ...]. The pool is returned with the new states."""
    layout = runtime.layout
    # A CPU is bound by memory, and so touches only the states in use. An accelerator wants them all at once.
    batch_size = 1 if layout.platform == "cpu" else len(cache.read_slots)

    def on_shard(tokens: Gated, pool: Array, cache: SlotCache, layer: Array) -> tuple[Array, Array]:
        count, size = len(tokens.v), min(_chunk_size(tokens), len(tokens.v))
        tokens = jax.tree.map(lambda x: jnp.pad(x, [(0, size)] + [(0, 0)] * (x.ndim - 1)), tokens)
        results = jnp.zeros(tokens.v.shape), pool
        if count > 1:
            results = _prefill(tokens, results, cache, layer, size)
        output, pool = _decode(tokens, results, cache, layer, batch_size)
        return output[:count], pool

    heads, whole = layout.spec((None, "heads"), tokens.v.shape[:2]), PartitionSpec()
    pools = PartitionSpec(None, None, heads[1])
    run = cpu.in_slots if cpu.supports(tokens, runtime) else on_shard
    sharded = layout.on_shards(run, (heads, pools, whole, whole), (heads, pools))
    return sharded(tokens, pool, cache._replace(pools=()), layer)


def _chunk_size(tokens: Gated) -> int:
    return SHORT_CHUNK if tokens.log_decay.ndim == tokens.k.ndim else CHUNK


def _decode(tokens: Gated, results: tuple[Array, Array], cache: SlotCache, layer: Array, batch_size: int) -> Any:
    """The sequences that have one token, `batch_size` at a time."""
    single = jnp.diff(cache.query_starts) == 1
    order = jnp.argsort(~single, stable=True)

    def visit(index: Array, results: tuple[Array, Array]) -> tuple[Array, Array]:
        output, pool = results
        seqs = jax.lax.dynamic_slice_in_dim(order, index * batch_size, batch_size)
        places = cache.query_starts[seqs]
        own = jax.tree.map(lambda x: x[places], tokens)
        values, states = jax.vmap(jax.vmap(step))(own, read_state(pool, layer, cache.read_slots[seqs]))
        output = output.at[jnp.where(single[seqs], places, len(output))].set(values, mode="drop")
        slots = jnp.where(single[seqs], cache.write_slots[seqs], pool.shape[1])
        return output, pool.at[layer, slots].set(states, mode="drop")

    return jax.lax.fori_loop(0, -(-single.sum() // batch_size), visit, results)


def _prefill(tokens: Gated, results: tuple[Array, Array], cache: SlotCache, layer: Array, size: int) -> Any:
    """The sequences that have several tokens, one after another, in chunks of `size`."""
    several = jnp.diff(cache.query_starts) > 1
    order = jnp.argsort(~several, stable=True)

    def visit(index: Array, results: tuple[Array, Array]) -> tuple[Array, Array]:
        output, pool = results
        seq = order[index]
        first, end = cache.query_starts[seq], cache.query_starts[seq + 1]
        commit = first + cache.commit_lengths[seq]

        def take_chunk(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
            start, output, state, committed = carry
            stop = jnp.minimum(start + size, jnp.where(start < commit, commit, end))
            inside = start + jnp.arange(size) < stop

            def cut(x: Array) -> Array:
                return jnp.where(
                    inside.reshape(-1, *[1] * (x.ndim - 1)), jax.lax.dynamic_slice_in_dim(x, start, size), 0
                )

            values, state = _advance_heads(_prepare_heads(jax.tree.map(cut, tokens), jnp.zeros(size, bool)), state)
            # The zeros past `stop` are overwritten by the chunks, sequences and decodes that come later.
            output = jax.lax.dynamic_update_slice_in_dim(output, values, start, 0)
            return stop, output, state, jnp.where(stop == commit, state, committed)

        state = read_state(pool, layer, cache.read_slots[seq])
        _, output, _, state = jax.lax.while_loop(
            lambda carry: carry[0] < end, take_chunk, (first, output, state, state)
        )
        return output, pool.at[layer, cache.write_slots[seq]].set(state)

    return jax.lax.fori_loop(0, several.sum(), visit, results)
