"""Multiply each group of rows by its expert's weight on one GPU or TPU, with a kernel if it passes a self-check."""

import math
from collections.abc import Sequence
from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jaxtyping import Array, Float

from elm.ops.matmul.stored import Stored, storage
from elm.ops.moe import loop
from elm.ops.moe.groups import Groups, Tiling
from elm.ops.moe.weights import expert_weights
from elm.ops.runtime import Runtime
from elm.ops.scopes import flops_scope, kernel_scope
from elm.ops.self_check import self_check
from elm.parallel.hardware import compute_capability
from elm.quant.packed import Packed

_TOLERANCE = 2e-2
# This is a prime, so that no two rows or experts of a sample are alike.
_PERIOD = 1_000_003


def choose_tiling(weights: Sequence[Stored], balanced_rows: float, runtime: Runtime) -> Tiling:
    """Choose one tiling for all of `weights`. The loop takes any tile size, so a kernel's choice wins."""
    backend = next(filter(None, (_kernels(weight, runtime) for weight in weights)), loop)
    experts = weights[0].shape[0]
    return Tiling(backend.tile_size(balanced_rows / experts), experts, balanced_rows)


def _kernels(weights: Stored, runtime: Runtime) -> ModuleType | None:
    """Return the module of a kernel that takes these weights, if any. It is imported on use, as Pallas is slow."""
    stored, platform = storage(weights), runtime.layout.platform
    if not runtime.use_kernel or isinstance(stored, Packed) or not stored.dtype == runtime.dtype == jnp.bfloat16:
        return None
    if platform != "tpu" and int(compute_capability()) != 9:
        return None
    kernels = import_module("elm.ops.moe.megablox" if platform == "tpu" else "elm.ops.moe.hopper")
    return kernels if kernels.supports(*weights.shape[1:]) else None


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def grouped_matmul(
    x: Float[Array, "rows in"], weights: Stored, groups: Groups, runtime: Runtime
) -> Float[Array, "rows out"]:
    """`weights` are [experts, out, in], and rows are in `exchange_dtype`. Past the last group they hold anything."""
    return _product(x, weights, groups, False, runtime)


def _product(x: Array, weights: Stored, groups: Groups, transposed: bool, runtime: Runtime) -> Array:
    x, kernels = x.astype(runtime.dtype), _kernels(weights, runtime)
    if kernels and _product_works(kernels, len(x), weights.shape, groups.tiling, transposed, runtime):
        place = expert_weights(weights, jnp.int32(0))
        with kernel_scope(kernels.NAME), flops_scope(_flops(weights, groups.tiling)):
            return kernels.product(x, place.stack, place.layer, groups, transposed)
    with kernel_scope(loop.NAME):
        return loop.product(x, weights, groups, transposed, runtime)


def _weight_gradient(dy: Array, x: Array, weights: Array, groups: Groups, runtime: Runtime) -> Array:
    dy, x, kernels = dy.astype(runtime.dtype), x.astype(runtime.dtype), _kernels(weights, runtime)
    if kernels and _weight_gradient_works(kernels, len(x), weights.shape, groups.tiling, runtime):
        with kernel_scope(kernels.NAME), flops_scope(_flops(weights, groups.tiling)):
            return kernels.weight_gradient(dy, x, groups)
    with kernel_scope(loop.NAME):
        return loop.weight_gradient(dy, x, groups, runtime).astype(weights.dtype)


def _flops(weights: Stored, tiling: Tiling) -> float:
    return 2 * tiling.balanced_tiles * tiling.tile * weights.shape[1] * weights.shape[2]


def _forward(x: Any, weights: Any, groups: Any, runtime: Runtime) -> tuple[Array, tuple]:
    trains = any(leaf.perturbed for leaf in jax.tree.leaves(weights))
    x, weights, groups = custom_vjp_primal_tree_values((x, weights, groups))
    # Only a weight's gradient needs the rows.
    rows = x if trains and isinstance(weights, Array) else None
    return _product(x, weights, groups, False, runtime), (rows, weights, groups)


def _backward(runtime: Runtime, saved: tuple, dy: Array) -> tuple[Array | None, Array | None, None]:
    x, weights, groups = saved
    if isinstance(dy, SymbolicZero):
        return None, None, None
    d_weights = None if x is None else _weight_gradient(dy, x, weights, groups, runtime)
    return _product(dy, weights, groups, True, runtime), d_weights, None


grouped_matmul.defvjp(_forward, _backward, symbolic_zeros=True)


@cache
def _product_works(
    kernels: ModuleType, rows: int, shape: tuple[int, ...], tiling: Tiling, transposed: bool, runtime: Runtime
) -> bool:
    groups = _sample_groups(rows, tiling)
    used = int(groups.sizes.sum())

    def kernel(x: Array, weights: Array, groups: Groups) -> Array:
        return kernels.product(x, weights, jnp.int32(0), groups, transposed)[:used]

    def reference(x: Array, weights: Array, groups: Groups) -> Array:
        return loop.product(x, weights, groups, transposed, runtime)[:used]

    inputs = _sample((rows, shape[1 if transposed else 2]), 0), _sample(shape, 1), groups
    return self_check(kernels.NAME, kernel, reference, inputs, _TOLERANCE)


@cache
def _weight_gradient_works(
    kernels: ModuleType, rows: int, shape: tuple[int, ...], tiling: Tiling, runtime: Runtime
) -> bool:
    def reference(dy: Array, x: Array, groups: Groups) -> Array:
        return loop.weight_gradient(dy, x, groups, runtime)

    inputs = _sample((rows, shape[1]), 0), _sample((rows, shape[2]), 1), _sample_groups(rows, tiling)
    return self_check(f"{kernels.NAME} gradient", kernels.weight_gradient, reference, inputs, _TOLERANCE)


def _sample_groups(rows: int, tiling: Tiling) -> Groups:
    """Make uneven groups, with an empty group and an unused tile if there is room for them."""
    odds = np.arange(tiling.experts) + (tiling.experts == 1)
    tiles = np.random.default_rng(0).multinomial(max(1, rows // tiling.tile - 1), odds / odds.sum())
    sizes: Any = (tiles * tiling.tile).astype(np.int32)
    return Groups(sizes, tiling)


def _sample(shape: tuple[int, ...], seed: int) -> np.ndarray:
    values = np.random.default_rng(seed).normal(size=min(_PERIOD, math.prod(shape)))
    return np.resize(values.astype(jnp.bfloat16), shape)
