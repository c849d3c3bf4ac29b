"""Grouped products on TPUs, through JAX's megablox kernels."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm, tgmm
from jaxtyping import Array

from elm.ops.matmul.stored import Stored, storage
from elm.ops.moe.groups import Groups, Operation
from elm.ops.moe.weights import expert_weights
from elm.ops.runtime import Runtime
from elm.quant.packed import Packed

NAME = "megablox experts"
_LANES = 128
# With tiles of 512 rows, the blocks and their sums stay within the 16 MiB that a kernel gets of VMEM.
_MOST_COLUMNS = 1024


def supports(_: Operation, weights: Stored, runtime: Runtime) -> bool:
    stored = storage(weights)
    in_bf16 = not isinstance(stored, Packed) and stored.dtype == runtime.dtype == jnp.bfloat16
    return in_bf16 and min(weights.shape[1:]) >= _LANES


def tile_size(rows_per_expert: float) -> int:
    return next((tile for tile in (512, 256) if rows_per_expert >= 4 * tile), 128 if rows_per_expert > 16 else 32)


def product(x: Array, weights: Stored, groups: Groups, transposed: bool, _: Any, interpret: bool = False) -> Array:
    """The experts of other layers get empty groups, which the kernel skips."""
    place: Any = expert_weights(weights, jnp.int32(0))
    stack, first = place.stack, place.layer
    sizes = jax.lax.dynamic_update_slice_in_dim(jnp.zeros(len(stack), jnp.int32), groups.sizes, first, 0)
    tiling = groups.tiling.tile, _block(x.shape[1]), _block(stack.shape[2 if transposed else 1])
    return gmm(x, stack, sizes, x.dtype, tiling, transpose_rhs=not transposed, interpret=interpret)


def weight_gradient(dy: Array, x: Array, groups: Groups, _: Any, interpret: bool = False) -> Array:
    tiling = groups.tiling.tile, _block(dy.shape[1]), _block(x.shape[1])
    return tgmm(dy.T, x, groups.sizes, x.dtype, tiling, interpret=interpret)


def _block(width: int) -> int:
    """Split the width into nearly equal blocks. The kernel masks the excess of the last one."""
    count = -(-width // _MOST_COLUMNS)
    return -(-width // (count * _LANES)) * _LANES
