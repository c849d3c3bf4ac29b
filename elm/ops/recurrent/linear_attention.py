"""Gated linear attention, over packed rows for training and over the engine's slots for generation.

The state is a matrix that decays, and then gains `outer(k, v)`. That is Mamba2 (Dao and Gu, 2024). With `beta` it is
the gated delta rule (Yang et al., 2024): what the state already recalls for `k` is first taken out of `v`.
"""

import math
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float

from elm.ops.common import Ids, TokenMask
from elm.ops.native.library import kernel
from elm.ops.recurrent.slots import SlotCache, read_state
from elm.ops.runtime import Runtime
from elm.ops.scopes import bytes_scope, flops_scope, keep, kernel_scope
from elm.ops.self_check import has_mosaic_gpu, self_check

State = Float[Array, "key value"]
CHUNK = 64
# With a decay for each feature, a chunk's scores are not a matrix product, and take memory for each feature.
SHORT_CHUNK = 16
GPU_KERNEL = "Mosaic GPU recurrence"
GPU_TILE = 8, 32
"""The GPU kernel takes states whose keys and values come in multiples of these."""
Results = tuple[Array, Array]
"""The outputs of a step, and the pool."""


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
    """The parts of a chunk that do not depend on the state before it."""

    values: Float[Array, "chunk value"]
    recall: Float[Array, "chunk key"] | None
    """`recall @ state` is subtracted from `values`. None without the delta rule."""
    queries: Float[Array, "chunk key"]
    scores: Float[Array, "chunk chunk"]
    keys: Float[Array, "chunk key"]
    decay: Float[Array, "#key 1"]


def prepare(tokens: Gated, restarts: Bool[Array, "chunk"], precision: str) -> RecurrentChunk:
    """The state is zero before each token that `restarts`."""
    q, k, v, log_decay, beta = tokens
    run, dot = restarts.cumsum(), partial(jnp.matmul, precision=precision)
    sees = jnp.tril(run[:, None] == run)
    # Summed within each run alone, so that not even a rounding error crosses from one example to the next.
    total = jnp.matmul(sees.astype(log_decay.dtype), log_decay.reshape(len(q), -1), precision="highest")
    decays = jnp.exp(jnp.where(sees[..., None], total[:, None] - total, -jnp.inf))
    from_state = jnp.where(run[:, None] == 0, jnp.exp(total), 0)

    def scores(x: Array) -> Array:
        return dot(x, k.T) * decays[..., 0] if log_decay.ndim == 1 else (x[:, None] * k * decays).sum(-1)

    recall = None
    if beta is not None:
        solve = _unit_lower_inverse(jnp.tril(beta[:, None] * scores(k), -1), precision) * beta
        v, recall = dot(solve, v), dot(solve, k * from_state)
    return RecurrentChunk(v, recall, q * from_state, scores(q), k * decays[-1], from_state[-1, :, None])


def advance(chunk: RecurrentChunk, state: State, precision: str) -> tuple[Float[Array, "chunk value"], State]:
    dot = partial(jnp.matmul, precision=precision)
    written = chunk.values if chunk.recall is None else chunk.values - dot(chunk.recall, state)
    output = dot(chunk.queries, state) + dot(chunk.scores, written)
    return output, state * chunk.decay + dot(chunk.keys.T, written)


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _unit_lower_inverse(lower: Float[Array, "chunk chunk"], precision: str) -> Float[Array, "chunk chunk"]:
    """Invert `I + lower` by doubling diagonal blocks. A power series would overflow when keys are similar."""
    (rows, columns), dot = np.indices(lower.shape), partial(jnp.matmul, precision=precision)
    # The highest bit in which its row and column differ is the size of the blocks that an entry joins.
    joins = np.frexp(rows ^ columns)[1]
    inverse = jnp.eye(len(lower)) - jnp.where(joins == 1, lower, 0)
    for level in range(2, joins.max() + 1):
        inverse -= dot(inverse, dot(jnp.where(joins == level, lower, 0), inverse))
    return inverse


def _inverse_forward(lower: Array, precision: str) -> tuple[Array, Array]:
    inverse = _unit_lower_inverse.fun(lower, precision)
    return inverse, inverse


def _inverse_backward(precision: str, inverse: Array, cotangent: Array) -> tuple[Array]:
    dot = partial(jnp.matmul, precision=precision)
    return (-dot(inverse.T, dot(cotangent, inverse.T)),)


_unit_lower_inverse.defvjp(_inverse_forward, _inverse_backward)


def _has_cpu_kernel(tokens: Gated, runtime: Runtime) -> bool:
    """The kernels go a token at a time, which beats XLA's many small products. They read values in whole vectors."""
    return runtime.cpu_kernels and tokens.v.shape[-1] % 16 == 0


@jax.custom_vjp
def cpu_over_rows(tokens: Gated, restarts: TokenMask) -> Array:
    with flops_scope(_flops(tokens)):
        return kernel("recurrent_forward", _like(tokens.v))(*_arrays(tokens), restarts.astype(jnp.int32))


def _cpu_backward(saved: tuple[Gated, Array], d_output: Array) -> tuple[Gated, None]:
    tokens, restarts = saved
    arrays = _arrays(tokens)
    call = kernel("recurrent_backward", list(map(_like, arrays)))
    # It computes the states again, and then two gradients for each product.
    with flops_scope(3 * _flops(tokens)):
        dq, dk, dv, d_decay, d_beta = call(*arrays, restarts.astype(jnp.int32), d_output)
    return Gated(dq, dk, dv, d_decay.reshape(tokens.log_decay.shape), None if tokens.beta is None else d_beta), None


cpu_over_rows.defvjp(lambda tokens, restarts: (cpu_over_rows.fun(tokens, restarts), (tokens, restarts)), _cpu_backward)


def cpu_in_slots(tokens: Gated, pool: Array, cache: SlotCache, layer: Array) -> tuple[Array, Array]:
    """The kernel writes the pool in place."""
    inputs = *_arrays(tokens), cache.read_slots, cache.write_slots, cache.commit_lengths, cache.query_starts, layer
    call = kernel("recurrent_slots", [_like(tokens.v), _like(pool)], input_output_aliases={len(inputs): 1})
    output, pool = call(*inputs, pool)
    return output, pool


def gpu_in_slots(tokens: Gated, pool: Array, cache: SlotCache, layer: Array) -> Results:
    # Pallas is slow to import.
    from elm.ops.recurrent import mosaic

    moved = 4 * (
        2 * len(cache.read_slots) * math.prod(pool.shape[2:]) + tokens.v.size + sum(map(np.size, _arrays(tokens)))
    )
    with kernel_scope(GPU_KERNEL), flops_scope(_flops(tokens)), bytes_scope(moved):
        return mosaic.in_slots(tokens, pool, cache, layer)


def _has_gpu_kernel(tokens: Gated, runtime: Runtime) -> bool:
    sizes = tokens.k.shape[-1], tokens.v.shape[-1]
    if not runtime.use_kernel or not has_mosaic_gpu() or np.mod(sizes, GPU_TILE).any():
        return False
    return _gpu_kernel_works(*sizes, tokens.log_decay.ndim == tokens.k.ndim, tokens.beta is not None)


@cache
def _gpu_kernel_works(key_size: int, value_size: int, by_key: bool, delta: bool) -> bool:
    inputs = sample_step(key_size, value_size, by_key, delta)
    return self_check(GPU_KERNEL, gpu_in_slots, partial(xla_in_slots, batch_size=1), inputs, 1e-3)


def sample_step(key_size: int, value_size: int, by_key: bool, delta: bool) -> tuple[Any, ...]:
    """Return a step with a prompt, a decode, draft tokens after a snapshot, an unused sequence and padding."""
    draw: Any = partial(np.random.default_rng(0).random, dtype=np.float32)
    q, k, v = (draw((16, 2, size)) - 0.5 for size in (key_size, key_size, value_size))
    tokens = Gated(q, k / key_size**0.5, v, -draw(k.shape[: 2 + by_key]), draw((16, 2)) if delta else None)
    step = np.array([[-1, 1, 2, 0], [0, 1, 3, 0], [9, 1, 2, 0]], np.int32)
    cache = SlotCache._make(((), *step, np.array([0, 9, 10, 14, 14], np.int32)))
    return tokens, draw((2, 5, 2, key_size, value_size)), cache, np.int32(1)


def _flops(tokens: Gated) -> int:
    """Each token writes and reads the state. The delta rule reads it once more."""
    return (4 if tokens.beta is None else 6) * tokens.k.size * tokens.v.shape[-1]


def _arrays(tokens: Gated) -> list[Any]:
    log_decay = tokens.log_decay.reshape(*tokens.k.shape[:-1], -1)
    return [tokens.q, tokens.k, tokens.v, log_decay, np.zeros(0, np.float32) if tokens.beta is None else tokens.beta]


def _like(array: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


_prepare_heads = jax.vmap(prepare, (1, None, None))
_advance_heads = jax.vmap(advance, (0, 0, None), (1, 0))


def linear_attention(tokens: Gated, segment_ids: Ids, runtime: Runtime) -> Float[Array, "batch seq heads value"]:
    """`tokens` are [batch, seq, heads, ...]. The state restarts with each segment."""
    layout, length = runtime.layout, segment_ids.shape[1]
    size = min(_chunk_size(tokens), length)
    # On a GPU `high` is TF32, on tensor cores. Its errors add up to no more than those of the inputs' rounding to bf16.
    in_tf32 = layout.platform == "gpu" and runtime.dtype == jnp.bfloat16 and runtime.precision != "highest"
    precision = "high" if in_tf32 else "highest"

    def in_chunks(x: Array) -> Array:
        x = jnp.pad(x, [(0, -length % size)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(-1, size, *x.shape[1:])

    def over_row(tokens: Gated, restarts: Array) -> Array:
        tokens, restarts = jax.tree.map(in_chunks, (tokens, restarts))
        chunks = jax.vmap(_prepare_heads, (0, 0, None))(tokens, restarts, precision)
        state = jnp.zeros((*tokens.k.shape[2:], tokens.v.shape[-1]))
        _, outputs = jax.lax.scan(lambda state, chunk: _advance_heads(chunk, state, precision)[::-1], state, chunks)
        return outputs.reshape(-1, *outputs.shape[2:])[:length]

    # The state passes along the whole row, so `sp` does not split it.
    split = layout.spec(("batch", None, "heads"), tokens.v.shape[:3])
    over_rows = cpu_over_rows if _has_cpu_kernel(tokens, runtime) else jax.vmap(over_row)
    restarts = jnp.diff(segment_ids, prepend=0) != 0
    output = layout.on_shards(over_rows, (split, PartitionSpec(split[0])), split)(tokens, restarts)
    return keep(output, runtime.dtype)


def linear_attention_in_slots(
    tokens: Gated, pool: Float[Array, "layers slots heads key value"], cache: SlotCache, layer: Array, runtime: Runtime
) -> tuple[Float[Array, "tokens heads value"], Array]:
    """Run one step of the engine on `tokens` of shape [tokens, heads, ...]. Return the outputs and the pool."""
    layout = runtime.layout
    # A CPU is bound by memory, and so touches only the states in use. An accelerator wants them all at once.
    run: Any = partial(xla_in_slots, batch_size=1 if layout.platform == "cpu" else len(cache.read_slots))
    if _has_cpu_kernel(tokens, runtime):
        run = cpu_in_slots
    elif _has_gpu_kernel(tokens, runtime):
        run = gpu_in_slots
    heads, whole = layout.spec((None, "heads"), tokens.v.shape[:2]), PartitionSpec()
    pools = PartitionSpec(None, None, heads[1])
    sharded = layout.on_shards(run, (heads, pools, whole, whole), (heads, pools))
    return sharded(tokens, pool, cache._replace(pools=()), layer)


def xla_in_slots(tokens: Gated, pool: Array, cache: SlotCache, layer: Array, batch_size: int) -> Results:
    count, size = len(tokens.v), min(_chunk_size(tokens), len(tokens.v))
    tokens = jax.tree.map(lambda x: jnp.pad(x, [(0, size)] + [(0, 0)] * (x.ndim - 1)), tokens)
    results = jnp.zeros(tokens.v.shape), pool
    if count > 1:
        results = _prefill(tokens, results, cache, layer, size)
    output, pool = _decode(tokens, results, cache, layer, batch_size)
    return output[:count], pool


def _chunk_size(tokens: Gated) -> int:
    return SHORT_CHUNK if tokens.log_decay.ndim == tokens.k.ndim else CHUNK


def _decode(tokens: Gated, results: Results, cache: SlotCache, layer: Array, batch_size: int) -> Results:
    """Advance the sequences that have one token, `batch_size` at a time."""
    single = jnp.diff(cache.query_starts) == 1
    order = jnp.argsort(~single, stable=True)

    def visit(index: Array, results: Results) -> Results:
        output, pool = results
        seqs = jax.lax.dynamic_slice_in_dim(order, index * batch_size, batch_size)
        places = cache.query_starts[seqs]
        batch = jax.tree.map(lambda x: x[places], tokens)
        values, states = jax.vmap(jax.vmap(step))(batch, read_state(pool, layer, cache.read_slots[seqs]))
        output = output.at[jnp.where(single[seqs], places, len(output))].set(values, mode="drop")
        slots = jnp.where(single[seqs], cache.write_slots[seqs], pool.shape[1])
        return output, pool.at[layer, slots].set(states, mode="drop")

    return jax.lax.fori_loop(0, -(-single.sum() // batch_size), visit, results)


def _prefill(tokens: Gated, results: Results, cache: SlotCache, layer: Array, size: int) -> Results:
    """Advance the sequences that have several tokens, one after another, in chunks of `size`."""
    several = jnp.diff(cache.query_starts) > 1
    order = jnp.argsort(~several, stable=True)

    def visit(index: Array, results: Results) -> Results:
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

            chunk = _prepare_heads(jax.tree.map(cut, tokens), jnp.zeros(size, bool), "highest")
            values, state = _advance_heads(chunk, state, "highest")
            # The zeros past `stop` are overwritten by the chunks, sequences and decodes that come later.
            output = jax.lax.dynamic_update_slice_in_dim(output, values, start, 0)
            return stop, output, state, jnp.where(stop == commit, state, committed)

        state = read_state(pool, layer, cache.read_slots[seq])
        _, output, _, state = jax.lax.while_loop(
            lambda carry: carry[0] < end, take_chunk, (first, output, state, state)
        )
        return output, pool.at[layer, cache.write_slots[seq]].set(state)

    return jax.lax.fori_loop(0, several.sum(), visit, results)
