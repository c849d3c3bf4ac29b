"""Grouped products through tokamax, for training.

It takes weights as [experts, in, out]. Training copies a layer out of its stack anyway, and that copy transposes it.
"""

from typing import Any

import jax
from jaxtyping import Array

from elm.ops.matmul.stored import Indexed, Stored, dense
from elm.ops.moe.groups import Groups, Operation
from elm.ops.runtime import Runtime
from elm.ops.tokamax import on_target_card
from elm.parallel.hardware import compute_capability
from elm.quant.packed import Packed

NAME = "tokamax experts"
_DEPTH = 64


def supports(operation: Operation, weights: Stored, runtime: Runtime) -> bool:
    """A packed weight is unpacked for its input's gradient alone. Only Hopper has a kernel for a weight's gradient."""
    if runtime.dtype.itemsize != 2 or isinstance(weights, Indexed) or any(size % _DEPTH for size in weights.shape[1:]):
        return False
    if operation == "weight gradient":
        return int(compute_capability()) == 9
    return operation == "input gradient" or not isinstance(weights, Packed)


def tile_size(rows_per_expert: float) -> int:
    return 64 if rows_per_expert < 512 else 128


def product(x: Array, weights: Stored, groups: Groups, transposed: bool, runtime: Runtime) -> Array:
    if isinstance(weights, Packed):
        # Otherwise XLA unpacks all of a layer's projections early, and holds them together.
        x, weights = jax.lax.optimization_barrier((x, weights))
    matrices = dense(weights).astype(x.dtype)
    return _ragged_dot(
        x, matrices if transposed else matrices.swapaxes(1, 2), groups.sizes, max(groups.tiling.tile, 64), runtime
    )


def weight_gradient(dy: Array, x: Array, groups: Groups, runtime: Runtime) -> Array:
    # In a partial step it would multiply whatever follows the last group by zero.
    dy, x, sizes = groups.in_steps(_DEPTH, dy, x)
    over_rows = jax.lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])
    height = 128 if dy.shape[1] % 128 == 0 else 64
    return _ragged_dot(dy, x, sizes, height, runtime, ragged_dot_dimension_numbers=over_rows)


def _ragged_dot(left: Array, right: Array, sizes: Array, height: int, runtime: Runtime, **options: Any) -> Array:
    from tokamax._src.ops.ragged_dot.pallas_mosaic_gpu import Config, PallasMosaicGpuRaggedDot

    options |= {"group_sizes": sizes, "preferred_element_type": runtime.exchange_dtype}
    with on_target_card():
        config = PallasMosaicGpuRaggedDot().bind(left, right, **options).heuristics_config
        if int(compute_capability()) == 9:
            # Its default there is 64 by 64. These sums fit 128 registers of each thread, and 256 does not compile.
            width = next(n for n in (192, 128, 64) if right.shape[-1] % n == 0 and n * height <= 128 * 128)
            config = Config(block_m=height, block_n=width, block_k=_DEPTH, num_stages=3, split_k=1, persistent=False)
        return PallasMosaicGpuRaggedDot(config=config)(left, right, **options)
