"""GPipe: each `pp` stage holds a share of the layers, and microbatches flow through the stages in turn."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec
from jaxtyping import PyTree

from elm.parallel.mesh import Layout

# (a stage's layers, which are real, the activations, what belongs to their rows) -> (activations, sums by layer)
RunLayers = Callable[[PyTree, Array | None, PyTree, PyTree], tuple[PyTree, PyTree]]


def pipeline_microbatches(rows: int, layout: Layout) -> int:
    """Choose the count m. With s stages, (s - 1) / (m + s - 1) of the time is idle, which is little beyond 4s."""
    local_rows = rows // layout.ways("batch") if rows % layout.ways("batch") == 0 else rows
    return max(count for count in range(1, 4 * layout.ways("layers") + 1) if local_rows % count == 0)


def pipeline(run_layers: RunLayers, layers: PyTree, x: PyTree, by_row: PyTree, layout: Layout) -> tuple[PyTree, PyTree]:
    """Call `run_layers` with `layers` split over the stages. If that is uneven, the last stages get fewer."""
    rows, stages = len(jax.tree.leaves(x)[0]), layout.ways("layers")
    count = pipeline_microbatches(rows, layout)
    layers, active = _filled_up(layers, stages)

    def cut(array: Array) -> Array:
        # A microbatch takes every count-th row, so that no row has to leave its device.
        array = jnp.broadcast_to(array, (rows, *array.shape[1:]))
        return array.reshape(-1, count, *array.shape[1:]).swapaxes(0, 1)

    def run_stage(
        place: Array, layers: PyTree, active: Array | None, inputs: PyTree, by_row: PyTree
    ) -> tuple[PyTree, PyTree]:
        def tick(received: PyTree, time: Array) -> tuple[PyTree, PyTree]:
            turn = time - place[0]
            microbatch, extras = jax.tree.map(lambda array: array[turn.clip(0, count - 1)], (inputs, by_row))
            microbatch = jax.tree.map(lambda first, later: jnp.where(place[0] == 0, first, later), microbatch, received)
            result, sums = run_layers(layers, active, microbatch, extras)
            sums = jax.tree.map(lambda total: jnp.where((turn >= 0) & (turn < count), total, 0), sums)
            return jax.lax.ppermute(result, "pp", [(stage, stage + 1) for stage in range(stages - 1)]), (result, sums)

        def from_last_stage(results: Array) -> Array:
            # Use fp32, which every back end can sum across devices.
            finished = jnp.where(place[0] == stages - 1, results[stages - 1 :], 0).astype(jnp.float32)
            return jax.lax.psum(finished, "pp").astype(results.dtype)

        start = jax.tree.map(lambda array: array[0], inputs)
        _, (results, sums) = jax.lax.scan(tick, start, jnp.arange(count + stages - 1))
        return jax.tree.map(from_last_stage, results), jax.tree.map(lambda total: total.sum(0), sums)

    staged, whole = PartitionSpec("pp"), PartitionSpec()
    run = jax.shard_map(
        run_stage,
        mesh=layout.mesh,
        in_specs=(staged, staged, staged, whole, whole),
        out_specs=(whole, staged),
        axis_names={"pp"},
        check_vma=False,
    )
    results, sums = run(jnp.arange(stages), layers, active, *jax.tree.map(cut, (x, by_row)))
    return jax.tree.map(lambda result, like: result.swapaxes(0, 1).reshape(like.shape), results, x), sums


def _filled_up(layers: PyTree, stages: int) -> tuple[PyTree, Array | None]:
    """All stages run one program, so the last ones get layers of zeros, whose results are dropped."""
    real = len(jax.tree.leaves(layers)[0])
    if not (missing := -real % stages):
        return layers, None
    filled = jax.tree.map(lambda stack: jnp.pad(stack, [(0, missing)] + [(0, 0)] * (stack.ndim - 1)), layers)
    return filled, jnp.arange(real + missing) < real
