"""The forms in which a weight reaches a product, and how XLA unpacks one."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from elm.ops.common import contract
from elm.quant.packed import Packed, order_copies

BLOCK_VALUES = 2**26


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Indexed:
    """One layer of a stacked weight. A kernel reads it in place, where a slice would copy it for every token."""

    stack: Array | Packed
    layer: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stack.shape[1:]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sliced(Indexed):
    """One layer in training. The kernels still read the stack, so XLA drops `value`, which only takes the gradient."""

    value: Array | Packed


Stored = Array | Packed | Indexed


def is_stored(node: object) -> bool:
    return isinstance(node, Packed | Indexed)


def storage(weight: Stored) -> Array | Packed:
    return weight.stack if isinstance(weight, Indexed) else weight


def in_place(weight: Stored) -> Stored:
    return Indexed(weight.stack, weight.layer) if isinstance(weight, Sliced) else weight


def one_layer(weight: Stored) -> Array | Packed:
    if isinstance(weight, Sliced):
        return weight.value
    return weight.stack[weight.layer] if isinstance(weight, Indexed) else weight


def dense(weight: Stored) -> Array:
    weight = one_layer(weight)
    return weight.dequantize() if isinstance(weight, Packed) else weight


def is_reordered(weight: Stored) -> bool:
    packed = storage(weight)
    return isinstance(packed, Packed) and packed.order is not None


def in_stored_order(x: Array, weight: Stored) -> tuple[Array, Stored]:
    """Return the operands of the same product, with the features of `x` in the order of the weight's codes."""
    packed = storage(weight)
    if not isinstance(packed, Packed) or packed.order is None:
        return x, weight
    plain = replace(packed, order=None)
    if isinstance(weight, Indexed):
        return jnp.take(x, packed.order[weight.layer, 0], axis=-1), Indexed(plain, weight.layer)
    return jnp.take(x, packed.order[0], axis=-1), plain


def dividing_shape(weight: Stored) -> tuple[int, ...]:
    """Return the shape that mesh axes must divide. A shard of a packed weight needs whole blocks and whole bytes."""
    packed = storage(weight)
    if not isinstance(packed, Packed):
        return weight.shape
    if packed.scheme.reordered:
        # A run of its codes meets inputs from all over the row, so only its rows are split.
        return *weight.shape[:-2], order_copies(weight.shape[-2]), 1
    whole = not packed.padding and packed.scheme.block_size * packed.scheme.format.bits % 8 == 0
    return *weight.shape[:-1], packed.scales.shape[-1] if whole else 1


def is_large(weight: Packed) -> bool:
    return weight.shape[0] * weight.shape[1] > 4 * BLOCK_VALUES


def packed_product(x: Float[Array, "... in"], weight: Packed, precision: str) -> Float[Array, "... out"]:
    if not is_large(weight):
        return contract("...i,oi->...o", x, weight.dequantize().astype(x.dtype), precision)

    def write(start: Array, block: Array, _: Array, products: Array) -> Array:
        part = contract("...i,oi->...o", x, block.astype(x.dtype), precision)
        return jax.lax.dynamic_update_slice_in_dim(products, part, start, axis=-1)

    return _over_blocks(write, weight, jnp.zeros((*x.shape[:-1], weight.shape[0])))


def packed_input_gradient(dy: Float[Array, "... out"], weight: Packed, precision: str) -> Float[Array, "... in"]:
    def add(start: Array, block: Array, is_new: Array, dx: Array) -> Array:
        part = jax.lax.dynamic_slice_in_dim(dy, start, len(block), axis=-1)
        return dx + contract("...o,oi->...i", part, jnp.where(is_new[:, None], block, 0).astype(dy.dtype), precision)

    return _over_blocks(add, weight, jnp.zeros((*dy.shape[:-1], weight.shape[1])))


def _over_blocks(visit: Callable[[Array, Array, Array, Array], Array], weight: Packed, total: Array) -> Array:
    """Unpack a large weight a block of rows at a time. The last block may overlap the one before."""
    rows, columns = weight.shape
    count = -(-rows * columns // BLOCK_VALUES)
    size = min(rows, -(-rows // (128 * count)) * 128)

    def visit_block(number: Array, total: Array) -> Array:
        start = jnp.minimum(number * size, rows - size)
        block = jax.tree.map(lambda part: jax.lax.dynamic_slice_in_dim(part, start, size), weight)
        return visit(start, block.dequantize(), start + jnp.arange(size) >= number * size, total)

    return jax.lax.fori_loop(0, -(-rows // size), visit_block, total)
