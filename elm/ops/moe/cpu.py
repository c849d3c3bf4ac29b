"""Experts on a CPU: rows are sorted by expert, and a loop multiplies them a tile at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from elm.ops.common import T
from elm.ops.matmul.products import matmul
from elm.ops.matmul.stored import Indexed, Stored, one_layer
from elm.ops.moe.groups import Tiling
from elm.ops.moe.weights import Choices, ExpertWeights, Shares, Tokens, expert_weights
from elm.ops.runtime import Runtime
from elm.ops.scopes import keep, trips_scope

MAX_TILE = 128


def mix(x: Tokens, choices: Choices, shares: Shares, experts: ExpertWeights, runtime: Runtime) -> Tokens:
    """A choice outside these experts adds nothing."""
    count = experts.count
    chosen = jnp.where(choices < 0, count, choices).clip(max=count).ravel()
    order, sizes = jnp.argsort(chosen), jnp.bincount(chosen, length=count + 1)[:count]

    def multiply(rows: Array, weight: Stored) -> Array:
        product = tiled(rows, weight, sizes, runtime)
        return product if isinstance(weight, Indexed) else keep(product, runtime.dtype)

    rows = x[order // choices.shape[1]]
    projected = experts.project(multiply, rows)
    if experts.scales_inputs:
        projected = [product * shares.ravel()[order, None] for product in projected]
    if experts.biases:
        owners = chosen[order].clip(max=count - 1)
        projected = [product + bias[owners] for product, bias in zip(projected, experts.biases, strict=True)]
    outputs = experts.project_down(multiply, experts.activation(*projected))
    outputs = outputs[jnp.argsort(order)].reshape(*choices.shape, -1)
    return (outputs if experts.scales_inputs else outputs * shares[..., None]).sum(1)


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def tiled(x: Array, weights: Stored, sizes: Array, runtime: Runtime) -> Array:
    """Loop over as many tiles as the groups fill. Such a loop has no transpose, so its gradient is written out."""

    def visit(expert: Array, start: Array, tiles: list[Array], products: Array) -> Array:
        product = _product(runtime, tiles[0], expert_weights(weights, expert))
        return jax.lax.dynamic_update_slice_in_dim(products, product, start, 0)

    return _over_tiles(visit, [x], sizes, jnp.zeros((len(x) + _tile(x, sizes), weights.shape[1])))[: len(x)]


def _backward(runtime: Runtime, saved: tuple, cotangent: Array) -> tuple[Array, Array | None, None]:
    x, weights, sizes = saved

    def visit(expert: Array, start: Array, tiles: list[Array], sums: tuple[Array, Any]) -> tuple[Array, Any]:
        weight = one_layer(expert_weights(weights, expert))
        d_rows, d_weight = jax.vjp(partial(_product, runtime), tiles[0], weight)[1](tiles[1])
        dx = jax.lax.dynamic_update_slice_in_dim(sums[0], d_rows, start, 0)
        return dx, None if sums[1] is None else sums[1].at[expert].add(d_weight)

    d_weights = jnp.zeros(weights.shape) if isinstance(weights, Array) else None
    dx = jnp.zeros((len(x) + _tile(x, sizes), x.shape[1]), x.dtype)
    dx, d_weights = _over_tiles(visit, [x, cotangent], sizes, (dx, d_weights))
    return dx[: len(x)], None if d_weights is None else d_weights.astype(weights.dtype), None


tiled.defvjp(lambda x, weights, sizes, runtime: (tiled.fun(x, weights, sizes, runtime), (x, weights, sizes)), _backward)


def _tile(x: Array, sizes: Array) -> int:
    return min(MAX_TILE, 1 << (len(x) // (2 * len(sizes))).bit_length())


def _over_tiles(visit: Callable[..., T], arrays: list[Array], sizes: Array, state: T) -> T:
    """A tile's rows past the end of its group are zeros. Tiles come in order, so the next group overwrites them."""
    size = _tile(arrays[0], sizes)
    counts, ends = -(-sizes // size), sizes.cumsum()
    tile_ends, padded = counts.cumsum(), [jnp.pad(array, ((0, size), (0, 0))) for array in arrays]

    def visit_tile(tile: Array, state: T) -> T:
        expert = (tile >= tile_ends).sum()
        start = ends[expert] - sizes[expert] + (tile - tile_ends[expert] + counts[expert]) * size
        in_group = (start + jnp.arange(size) < ends[expert])[:, None]
        tiles = [jnp.where(in_group, jax.lax.dynamic_slice_in_dim(array, start, size), 0) for array in padded]
        return visit(expert, start, tiles, state)

    with trips_scope(Tiling(size, len(sizes), len(arrays[0])).balanced_tiles):
        return jax.lax.fori_loop(0, tile_ends[-1], visit_tile, state)


def _product(runtime: Runtime, rows: Array, weight: Stored) -> Array:
    return matmul(rows, [weight], (None, None), runtime)[0]
