"""Grouped products in XLA. Each step of a loop reads, and unpacks, only the experts of a few tiles."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from elm.ops.common import contract
from elm.ops.matmul import fp8
from elm.ops.matmul.stored import BLOCK_VALUES, Stored, dense
from elm.ops.moe.groups import Groups
from elm.ops.moe.weights import expert_weights
from elm.ops.runtime import Runtime
from elm.ops.scopes import trips_scope

NAME = "tiled experts"
_MOST_WASTE = 1.5


def tile_size(rows_per_expert: float) -> int:
    """Few rows are bound by reading weights, so a tile holds a whole group. Many get smaller tiles, to pad less."""
    whole_group = 2 ** math.ceil(math.log2(max(1, 2 * rows_per_expert)))
    half_a_group = whole_group // 4
    return min(whole_group, max(64, half_a_group), 512)


def product(x: Array, weights: Stored, groups: Groups, transposed: bool, runtime: Runtime) -> Array:
    if not transposed and fp8.multiplies_in_fp8(weights, runtime):
        x = fp8.rounded(x, weights)
    tiles = x.reshape(-1, groups.tiling.tile, x.shape[1])
    spec, width = ("nto,noi->nti", weights.shape[2]) if transposed else ("nti,noi->nto", weights.shape[1])

    def write(first: Array, owners: Array, products: Array) -> Array:
        matrices = dense(expert_weights(weights, owners.clip(max=weights.shape[0] - 1))).astype(x.dtype)
        batch = jax.lax.dynamic_slice_in_dim(tiles, first, len(owners))
        batch = contract(spec, batch, matrices, runtime.precision).astype(products.dtype)
        return jax.lax.dynamic_update_slice_in_dim(products, batch, first, 0)

    products = jnp.zeros((*tiles.shape[:2], width), runtime.exchange_dtype)
    return _over_tiles(write, groups, len(x), weights.shape, products, repeats=True).reshape(len(x), width)


def weight_gradient(dy: Array, x: Array, groups: Groups, runtime: Runtime) -> Float[Array, "experts out in"]:
    shape = groups.tiling.experts, dy.shape[1], x.shape[1]
    tiles = [rows.reshape(-1, groups.tiling.tile, rows.shape[1]) for rows in (dy, x)]

    def add(first: Array, owners: Array, sums: Array) -> Array:
        batch_dy, batch_x = (jax.lax.dynamic_slice_in_dim(array, first, len(owners)) for array in tiles)
        return sums.at[owners].add(contract("nto,nti->noi", batch_dy, batch_x, runtime.precision), mode="drop")

    return _over_tiles(add, groups, len(x), shape, jnp.zeros(shape), repeats=False).astype(runtime.exchange_dtype)


def _over_tiles(
    visit: Callable[..., Array], groups: Groups, rows: int, shape: tuple[int, ...], total: Array, repeats: bool
) -> Array:
    """The last step may overlap the one before. Unless it `repeats` those tiles, they have no owner."""
    experts, outputs, inputs = shape
    owners = groups.owners(rows)
    # Small experts go several at a time, to fill the device.
    batch = max(1, min(BLOCK_VALUES // (outputs * inputs), experts // 8, len(owners)))

    def step(number: Array, total: Array) -> Array:
        first = jnp.minimum(number * batch, len(owners) - batch)
        batch_owners = jax.lax.dynamic_slice_in_dim(owners, first, batch)
        is_new = first + jnp.arange(batch) >= number * batch
        return visit(first, batch_owners if repeats else jnp.where(is_new, batch_owners, experts), total)

    if batch == len(owners):
        return visit(0, owners, total)
    most, usual = -(-len(owners) // batch), math.ceil(groups.tiling.balanced_tiles / batch)
    # If the count of steps depends on the data, a GPU waits for the host after each.
    steps = most if most <= _MOST_WASTE * usual else -(-groups.used_tiles // batch)
    with trips_scope(usual):
        return jax.lax.fori_loop(0, steps, step, total)
