"""Products with a packed weight in XLA. A large weight, such as a head, is unpacked a block of rows at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from elm.ops.contract import contract
from elm.quant.packed import Packed

BLOCK_VALUES = 2**26


def is_large(weight: Packed) -> bool:
    return weight.shape[0] * weight.shape[1] > 4 * BLOCK_VALUES


def product(x: Float[Array, "... in"], weight: Packed, precision: str) -> Float[Array, "... out"]:
    if not is_large(weight):
        return contract("...i,oi->...o", x, weight.dequantize().astype(x.dtype), precision)

    def write(start: Array, block: Array, _: Array, products: Array) -> Array:
        own = contract("...i,oi->...o", x, block.astype(x.dtype), precision)
        return jax.lax.dynamic_update_slice_in_dim(products, own, start, axis=-1)

    return _over_blocks(write, weight, jnp.zeros((*x.shape[:-1], weight.shape[0])))


def input_gradient(dy: Float[Array, "... out"], weight: Packed, precision: str) -> Float[Array, "... in"]:
    def add(start: Array, block: Array, is_new: Array, dx: Array) -> Array:
        own = jax.lax.dynamic_slice_in_dim(dy, start, len(block), axis=-1)
        return dx + contract("...o,oi->...i", own, jnp.where(is_new[:, None], block, 0).astype(dy.dtype), precision)

    return _over_blocks(add, weight, jnp.zeros((*dy.shape[:-1], weight.shape[1])))


def _over_blocks(visit: Callable[[Array, Array, Array, Array], Array], weight: Packed, total: Array) -> Array:
    """The last block ends at the last row, and so may repeat a few of the block before."""
    rows, columns = weight.shape
    count = -(-rows * columns // BLOCK_VALUES)
    size = min(rows, -(-rows // (128 * count)) * 128)

    def visit_block(number: Array, total: Array) -> Array:
        start = jnp.minimum(number * size, rows - size)
        block = jax.tree.map(lambda part: jax.lax.dynamic_slice_in_dim(part, start, size), weight)
        return visit(start, block.dequantize(), start + jnp.arange(size) >= number * size, total)

    return jax.lax.fori_loop(0, -(-rows // size), visit_block, total)
