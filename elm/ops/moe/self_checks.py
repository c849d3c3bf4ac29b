"""Compare each grouped kernel with the XLA loop, once for each shape that a run gives it."""

import math
from functools import cache
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from elm.ops.moe import loop
from elm.ops.moe.groups import Groups, Tiling
from elm.ops.runtime import Runtime
from elm.ops.self_check import self_check

_TOLERANCE = 2e-2
# A prime, so that no two rows or experts of a sample are alike
_PERIOD = 1_000_003


@cache
def product_works(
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
def weight_gradient_works(
    kernels: ModuleType, rows: int, shape: tuple[int, ...], tiling: Tiling, runtime: Runtime
) -> bool:
    def reference(dy: Array, x: Array, groups: Groups) -> Array:
        return loop.weight_gradient(dy, x, groups, runtime)

    inputs = _sample((rows, shape[1]), 0), _sample((rows, shape[2]), 1), _sample_groups(rows, tiling)
    return self_check(f"{kernels.NAME} gradient", kernels.weight_gradient, reference, inputs, _TOLERANCE)


def _sample_groups(rows: int, tiling: Tiling) -> Groups:
    """Uneven, with an empty group and an unused tile where there is room for them."""
    odds = np.arange(tiling.experts) + (tiling.experts == 1)
    tiles = np.random.default_rng(0).multinomial(max(1, rows // tiling.tile - 1), odds / odds.sum())
    sizes: Any = (tiles * tiling.tile).astype(np.int32)
    return Groups(sizes, tiling)


def _sample(shape: tuple[int, ...], seed: int) -> np.ndarray:
    values = np.random.default_rng(seed).normal(size=min(_PERIOD, math.prod(shape)))
    return np.resize(values.astype(jnp.bfloat16), shape)
