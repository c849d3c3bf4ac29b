"""Grouped products through elm's GPU kernel, which reads experts in place in their stack, packed or not."""

import jax.numpy as jnp
from jaxtyping import Array

from elm.ops.matmul import mosaic
from elm.ops.matmul.fp8 import multiplies_in_fp8
from elm.ops.matmul.stored import Stored, dense, storage
from elm.ops.moe.groups import Groups, Operation
from elm.ops.moe.weights import expert_weights
from elm.ops.runtime import Runtime

NAME = "Mosaic GPU experts"


def supports(operation: Operation, weights: Stored, runtime: Runtime) -> bool:
    if operation == "input gradient":
        return runtime.dtype.itemsize == 2 and not any(size % mosaic.COLUMNS for size in weights.shape[1:])
    return operation == "product" and mosaic.supports(storage(weights), runtime.dtype)


def tile_size(rows_per_expert: float) -> int:
    """A tile holds a whole group even if routing is uneven, so that an expert is read once."""
    return mosaic.tile_size(4 * rows_per_expert if rows_per_expert <= 16 else max(rows_per_expert / 2, 64))


def product(x: Array, weights: Stored, groups: Groups, transposed: bool, runtime: Runtime) -> Array:
    if transposed:
        weights = dense(weights).astype(x.dtype).swapaxes(1, 2)
    place = expert_weights(weights, jnp.minimum(groups.owners(len(x)), weights.shape[0] - 1))
    options = {"in_fp8": multiplies_in_fp8(weights, runtime), "dtype": runtime.exchange_dtype}
    return mosaic.product(x, place.stack, place.layer, groups.used_tiles, **options)  # type: ignore[arg-type]
