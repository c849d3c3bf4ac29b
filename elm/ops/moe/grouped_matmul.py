"""Multiply each group of rows by its expert's weight on one GPU or TPU, with a kernel if it passes a self-check."""

from collections.abc import Sequence
from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jaxtyping import Array, Float

from elm.ops.matmul.stored import Indexed, Stored, storage
from elm.ops.moe import loop
from elm.ops.moe.groups import Groups, Operation, Tiling
from elm.ops.runtime import Runtime
from elm.ops.scopes import flops_scope, kernel_scope
from elm.ops.self_check import has_mosaic_gpu, noise, noisy_weight, self_check
from elm.ops.tokamax import has_tokamax
from elm.quant.packed import Packed, Scheme, abstract_packed

_TOLERANCE = 2e-2


def choose_tiling(weights: Sequence[Stored], balanced_rows: float, runtime: Runtime) -> Tiling:
    """Choose one tiling for all of `weights`. The loop takes any tile size, so a kernel's choice wins."""
    backend = next((kernels for weight in weights for kernels in _backends("product", weight, runtime)), loop)
    experts = weights[0].shape[0]
    return Tiling(backend.tile_size(balanced_rows / experts), experts, balanced_rows)


def _backends(operation: Operation, weights: Stored, runtime: Runtime) -> list[ModuleType]:
    """Return the modules whose kernels take these weights, best first. They are imported on use, as Pallas is slow."""
    found = {"megablox": runtime.layout.platform == "tpu", "tokamax": has_tokamax(), "mosaic": has_mosaic_gpu()}
    modules = (import_module(f"elm.ops.moe.{name}") for name in found if found[name] and runtime.use_kernel)
    return [module for module in modules if module.supports(operation, weights, runtime)]


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def grouped_matmul(
    x: Float[Array, "rows in"], weights: Stored, groups: Groups, runtime: Runtime
) -> Float[Array, "rows out"]:
    """`weights` are [experts, out, in], and rows are in `exchange_dtype`. Past the last group they hold anything."""
    return _product(x, weights, groups, False, runtime)


def _product(x: Array, weights: Stored, groups: Groups, transposed: bool, runtime: Runtime) -> Array:
    backend = _choose("input gradient" if transposed else "product", weights, groups.tiling, runtime)
    with kernel_scope(backend.NAME), flops_scope(_flops(weights, groups.tiling)):
        return backend.product(x.astype(runtime.dtype), weights, groups, transposed, runtime)


def _weight_gradient(dy: Array, x: Array, weights: Array, groups: Groups, runtime: Runtime) -> Array:
    backend = _choose("weight gradient", weights, groups.tiling, runtime)
    with kernel_scope(backend.NAME), flops_scope(_flops(weights, groups.tiling)):
        gradient = backend.weight_gradient(dy.astype(runtime.dtype), x.astype(runtime.dtype), groups, runtime)
    return gradient.astype(weights.dtype)


def _choose(operation: Operation, weights: Stored, tiling: Tiling, runtime: Runtime) -> ModuleType:
    stored, is_indexed = storage(weights), isinstance(weights, Indexed)
    form = stored.scheme if isinstance(stored, Packed) else stored.dtype
    # Further experts and rows only lengthen a kernel's grid.
    sample = _Sample(form, weights.shape[1:], is_indexed, tiling.tile)
    backends = _backends(operation, weights, runtime)
    return next((kernels for kernels in backends if _works(kernels, operation, sample, runtime)), loop)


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


class _Sample(NamedTuple):
    form: Scheme | np.dtype
    shape: tuple[int, ...]
    is_indexed: bool
    tile: int


@cache
def _works(kernels: ModuleType, operation: Operation, sample: _Sample, runtime: Runtime) -> bool:
    """Compare with the loop, on uneven groups with an empty one among them, and a tile after the last."""
    (outputs, inputs), tile, used = sample.shape, sample.tile, 4 * sample.tile
    shape = *[2] * sample.is_indexed, 3, outputs, inputs
    form = sample.form
    like = abstract_packed(shape, form) if isinstance(form, Scheme) else jax.ShapeDtypeStruct(shape, form)

    def run(backend: ModuleType, seed: Array, groups: Groups) -> Array:
        x, dy = (noise(seed + width, (used + tile, width), runtime.dtype) for width in (inputs, outputs))
        if operation == "weight gradient":
            return backend.weight_gradient(dy, x, groups, runtime)
        weights, transposed = noisy_weight(seed, like), operation == "input gradient"
        weights = Indexed(weights, jnp.int32(1)) if sample.is_indexed else weights
        return backend.product(dy if transposed else x, weights, groups, transposed, runtime)[:used]

    sizes: Any = np.array([3 * tile, 0, tile], np.int32)
    arguments = np.uint32(0), Groups(sizes, Tiling(tile, 3, used))
    return self_check(kernels.NAME, partial(run, kernels), partial(run, loop), arguments, _TOLERANCE)
