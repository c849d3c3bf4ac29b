"""A linear layer's three products on the CPU kernels. Activations go in and come out in fp32."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from elm.ops.matmul.stored import Indexed, Stored, storage
from elm.ops.native.library import kernel
from elm.quant.packed import Packed

# The gradient kernels read rows and blocks in runs of this many values.
_STRIDE = 32


def encoding(weight: Stored) -> tuple[int, int, tuple[float, ...]] | None:
    """Bits, block size and levels, or None for a type that the kernels do not read. One call takes one encoding."""
    stored = storage(weight)
    if isinstance(stored, Packed):
        return stored.scheme.format.bits, stored.scheme.block_size, stored.scheme.format.levels or ()
    return (8 * stored.dtype.itemsize, 0, ()) if stored.dtype in (jnp.float32, jnp.bfloat16) else None


def has_gradients(weights: Sequence[Stored]) -> bool:
    block = (encoding(weights[0]) or (0, 1))[1]
    return all(size % _STRIDE == 0 for weight in weights for size in (*weight.shape, block))


def matmul(x: Array, weights: Sequence[Stored], in_bf16: bool) -> list[Array]:
    results = [jax.ShapeDtypeStruct((*x.shape[:-1], weight.shape[0]), jnp.float32) for weight in weights]
    table, attributes = _format(weights[0], in_bf16)
    stored = [array for weight in weights for array in _arrays(weight)]
    return list(kernel("matmul", results)(x, table, *stored, **attributes))


def input_gradient(cotangents: Sequence[Array], weights: Sequence[Stored], in_bf16: bool) -> Array:
    result = jax.ShapeDtypeStruct((*cotangents[0].shape[:-1], weights[0].shape[1]), jnp.float32)
    table, attributes = _format(weights[0], in_bf16)
    pairs = [array for dy, weight in zip(cotangents, weights, strict=True) for array in (dy, *_arrays(weight))]
    return kernel("input_gradient", result)(table, *pairs, **attributes)


def weight_gradients(x: Array, cotangents: Sequence[Array], in_bf16: bool) -> list[Array]:
    results = [jax.ShapeDtypeStruct((cotangent.shape[-1], x.shape[-1]), jnp.float32) for cotangent in cotangents]
    return kernel("weight_gradient", results)(x, *cotangents, in_bf16=in_bf16)


def _arrays(weight: Stored) -> list[Any]:
    """Each weight has its own layer: one that was rounded on the way comes alone, beside others that are stacks."""
    layer = weight.layer if isinstance(weight, Indexed) else np.int32(0)
    return [layer, *jax.tree.leaves(storage(weight))]


def _format(weight: Stored, in_bf16: bool) -> tuple[np.ndarray, dict[str, Any]]:
    """The table of levels, and the call's attributes."""
    bits, block, levels = encoding(weight) or (0, 0, ())
    table = np.zeros(2 ** min(bits, 4), np.float32)
    table[: len(levels)] = levels
    return np.resize(table, 16), {"bits": np.int64(bits), "block": np.int64(block), "in_bf16": in_bf16}
