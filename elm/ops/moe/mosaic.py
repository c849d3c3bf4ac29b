"""Grouped products through elm's GPU kernel, which reads experts in place in their stack, packed or not."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array

from elm.ops.common import Ref, starts
from elm.ops.matmul import mosaic
from elm.ops.matmul.fp8 import multiplies_in_fp8
from elm.ops.matmul.stored import Stored, dense, storage
from elm.ops.moe.groups import Groups, Operation
from elm.ops.moe.weights import expert_weights
from elm.ops.runtime import Runtime
from elm.ops.warpgroup import COLUMNS, ROWS, Warpgroup

NAME = "Mosaic GPU experts"


def supports(operation: Operation, weights: Stored, runtime: Runtime) -> bool:
    if operation == "product":
        return mosaic.supports(storage(weights), runtime.dtype)
    return runtime.dtype.itemsize == 2 and not any(size % COLUMNS for size in weights.shape[1:])


def tile_size(rows_per_expert: float) -> int:
    """A tile holds a whole group even if routing is uneven, so that an expert is read once."""
    return mosaic.tile_size(4 * rows_per_expert if rows_per_expert <= 16 else max(rows_per_expert / 2, 64))


def product(x: Array, weights: Stored, groups: Groups, transposed: bool, runtime: Runtime) -> Array:
    if transposed:
        weights = dense(weights).astype(x.dtype).swapaxes(1, 2)
    place = expert_weights(weights, jnp.minimum(groups.owners(len(x)), weights.shape[0] - 1))
    options = {"in_fp8": multiplies_in_fp8(weights, runtime), "dtype": runtime.exchange_dtype}
    return mosaic.product(x, place.stack, place.layer, groups.used_tiles, **options)  # type: ignore[arg-type]


def weight_gradient(dy: Array, x: Array, groups: Groups, runtime: Runtime) -> Array:
    gpu, width = Warpgroup.of_card(), math.gcd(x.shape[1], 2 * COLUMNS)
    shape = groups.tiling.experts, dy.shape[1], x.shape[1]
    dy, x, sizes = groups.in_steps(COLUMNS, dy, x)

    def kernel(place: list[Array], firsts: Ref, counts: Ref, dy: Ref, x: Ref, gradients: Ref) -> None:
        expert, rows, columns = place[0], pl.ds(place[1] * ROWS, ROWS), pl.ds(place[2] * width, width)

        def visited(index: Array) -> list[list[Ref]]:
            tokens = pl.ds((firsts[expert] + index) * COLUMNS, COLUMNS)
            return [[dy.at[rows, tokens]], [x.at[tokens, columns]]]

        def step(_: Array, tiles: Any, __: None, total: Array) -> Array:
            return gpu.multiply(total, *tiles)

        sums = gpu.sweep(counts[expert], step, gpu.full((ROWS, width), 0), visited, 3)
        gpu.store(gradients.at[expert, rows, columns], sums)

    grid, counts = (shape[0], shape[1] // ROWS, shape[2] // width), sizes // COLUMNS
    call = gpu.launch("expert_gradients", kernel, grid, jax.ShapeDtypeStruct(shape, runtime.exchange_dtype))
    return call(starts(counts), counts, dy.T, x)
