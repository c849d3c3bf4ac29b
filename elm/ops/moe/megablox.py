"""Grouped products on TPUs, through JAX's megablox kernels."""

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm, tgmm
from jaxtyping import Array

from elm.ops.moe.groups import Groups

NAME = "megablox experts"
_LANES = 128
# With tiles of 512 rows, the blocks and their sums stay within the 16 MiB that a kernel gets of VMEM.
_MOST_COLUMNS = 1024


def supports(outputs: int, inputs: int) -> bool:
    return min(outputs, inputs) >= _LANES


def tile_size(rows_per_expert: float) -> int:
    return next((tile for tile in (512, 256) if rows_per_expert >= 4 * tile), 128 if rows_per_expert > 16 else 32)


def product(x: Array, stack: Array, first: Array, groups: Groups, transposed: bool, interpret: bool = False) -> Array:
    """The groups' experts begin at `stack[first]`. The others get empty groups, which the kernel skips."""
    sizes = jax.lax.dynamic_update_slice_in_dim(jnp.zeros(len(stack), jnp.int32), groups.sizes, first, 0)
    tiling = groups.tiling.tile, _block(x.shape[1]), _block(stack.shape[2 if transposed else 1])
    return gmm(x, stack, sizes, x.dtype, tiling, transpose_rhs=not transposed, interpret=interpret)


def weight_gradient(dy: Array, x: Array, groups: Groups, interpret: bool = False) -> Array:
    tiling = groups.tiling.tile, _block(dy.shape[1]), _block(x.shape[1])
    return tgmm(dy.T, x, groups.sizes, x.dtype, tiling, interpret=interpret)


def _block(width: int) -> int:
    """Split the width into nearly equal blocks. The kernel masks the excess of the last one."""
    count = -(-width // _MOST_COLUMNS)
    return -(-width // (count * _LANES)) * _LANES
