"""A step of the engine's linear attention on Mosaic GPU, which reads each state once and writes it once, in place.

A program takes some columns of one head of one sequence, and keeps them in registers while it goes through the tokens.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from elm.ops.common import Ref
from elm.ops.recurrent.linear_attention import GPU_TILE, Gated, State, step
from elm.ops.recurrent.slots import SlotCache

# This file needs jax 0.11, but types are checked with 0.10 too.
# mypy: disable-error-code="attr-defined, call-arg"


def in_slots(tokens: Gated, pool: Array, cache: SlotCache, layer: Array, interpret: Any = None) -> tuple[Array, Array]:
    (count, heads, width), (rows, columns) = tokens.v.shape, GPU_TILE
    # The four warps share out the columns, so a sum over the keys stays within a warp.
    tiling = plgpu.Tiling((GPU_TILE, (rows, columns // 4), (2,)))
    layout = plgpu.Layout.TILED(tiling, warp_dims=(-4,), lane_dims=(-3, -2), vector_dim=-1)

    def recurrence(inputs: Gated, facts: Ref, pool: Ref, output: Ref) -> None:
        seq, head, part = map(jax.lax.axis_index, ("seq", "head", "part"))
        layer, read, write, first, commit, end = (facts[seq, column] for column in range(6))
        values = pl.ds(part * columns, columns)

        def load(ref: Ref, summed: int) -> Array:
            return plgpu.load(ref, layout=layout.reduce(summed), optimized=False)

        def token_at(index: Array) -> Gated:
            def by_key(ref: Ref) -> Array:
                return ref[index, head] if len(ref.shape) == 2 else load(ref.at[index, head], 1)

            q, k, log_decay, beta = jax.tree.map(by_key, (inputs.q, inputs.k, inputs.log_decay, inputs.beta))
            return Gated(q, k, load(inputs.v.at[index, head, values], 0), log_decay, beta)

        def visit(index: Array, carry: tuple[Gated, State]) -> tuple[Gated, State]:
            # The next token is on its way while this one is computed.
            following = token_at(jnp.minimum(index + 1, end - 1))
            result, state = step(*carry)
            output[index, head, values] = result

            @pl.when(index + 1 == commit)
            def _() -> None:
                pool[layer, write, head, :, values] = state

            return following, state

        @pl.when(first < end)
        def _() -> None:
            stored = pool.at[layer, read, head, :, values]
            state = jax.lax.cond(
                read < 0,
                lambda: plgpu.layout_cast(jnp.zeros(stored.shape), layout),
                lambda: plgpu.load(stored, layout=layout, optimized=False),
            )
            jax.lax.fori_loop(first, end, visit, (token_at(first), state))

    starts, ends = cache.query_starts[:-1], cache.query_starts[1:]
    facts = jnp.broadcast_arrays(
        layer, cache.read_slots, cache.write_slots, starts, starts + cache.commit_lengths, ends
    )
    call = plgpu.kernel(
        recurrence,
        out_type=jax.ShapeDtypeStruct(tokens.v.shape, jnp.float32),
        grid=(len(starts), heads, width // columns),
        grid_names=("seq", "head", "part"),
        interpret=interpret,
    )
    updated = jax.new_ref(pool)
    output = call(tokens, jnp.stack(facts, axis=-1).astype(jnp.int32), updated)
    return jnp.where(jnp.arange(count)[:, None, None] < ends[-1], output, 0), jax.freeze(updated)
