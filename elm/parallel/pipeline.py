"""GPipe: each `pp` stage holds a share of the layers, and micro-batches flow through the stages in turn."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from elm.parallel.layout import Layout

# (a stage's layers, x, what belongs to x's rows) -> (x, a sum for each of the layers)
Stage = Callable[[Any, Array, Any], tuple[Array, Any]]


def micro_batches(rows: int, layout: Layout) -> int:
    """With m of them and s stages, a share (s - 1) / (m + s - 1) of the time is idle. Beyond 4s that is little."""
    each = rows // layout.ways("batch") if rows % layout.ways("batch") == 0 else rows
    return max(count for count in range(1, 4 * layout.ways("layers") + 1) if each % count == 0)


def pipeline(stage: Stage, layers: Any, x: Array, by_row: Any, layout: Layout) -> tuple[Array, Any]:
    """`stage(layers, x, by_row)`, with the first axis of `layers` split over the stages."""
    stages, count = layout.ways("layers"), micro_batches(len(x), layout)

    def cut(array: Array) -> Array:
        # A micro-batch takes every count-th row, so that no row has to leave its device.
        array = jnp.broadcast_to(array, (len(x), *array.shape[1:]))
        return array.reshape(-1, count, *array.shape[1:]).swapaxes(0, 1)

    def run_stage(place: Array, layers: Any, inputs: Array, by_row: Any) -> tuple[Array, Any]:
        def tick(received: Array, time: Array) -> tuple[Array, Any]:
            turn = time - place[0]
            own, extras = jax.tree.map(lambda array: array[turn.clip(0, count - 1)], (inputs, by_row))
            result, sums = stage(layers, jnp.where(place[0] == 0, own, received), extras)
            sums = jax.tree.map(lambda total: jnp.where((turn >= 0) & (turn < count), total, 0), sums)
            return jax.lax.ppermute(result, "pp", [(at, at + 1) for at in range(stages - 1)]), (result, sums)

        _, (results, sums) = jax.lax.scan(tick, inputs[0], jnp.arange(count + stages - 1))
        finished = jax.lax.psum(jnp.where(place[0] == stages - 1, results[stages - 1 :], 0), "pp")
        return finished, jax.tree.map(lambda total: total.sum(0), sums)

    staged, whole = PartitionSpec("pp"), PartitionSpec()
    run = jax.shard_map(
        run_stage,
        mesh=layout.mesh,
        in_specs=(staged, staged, whole, whole),
        out_specs=(whole, staged),
        axis_names={"pp"},
        check_vma=False,
    )
    results, sums = run(jnp.arange(stages), layers, *jax.tree.map(cut, (x, by_row)))
    return results.swapaxes(0, 1).reshape(x.shape), sums
