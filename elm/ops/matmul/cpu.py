"""A linear layer's three products on the CPU kernels. Activations go in and come out in fp32."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from elm.ops.matmul.stored import Indexed, Stored, storage
from elm.ops.native.library import has_integer_products, kernel
from elm.ops.scopes import flops_scope
from elm.quant.packed import Packed

# The gradient and integer kernels read rows and blocks in runs of this many values.
_STRIDE = 32


class Codes(IntEnum):
    """This mirrors `Codes` in `native/weights.h`."""

    TABLE1, TABLE2, TABLE4, INT8, FP8, BF16, FP32 = range(7)


class KernelFormat(NamedTuple):
    codes: Codes
    block_size: int = 0
    levels: tuple[float, ...] = ()


def encoding(weight: Stored) -> KernelFormat | None:
    """Return how the kernels read a weight, or None if they cannot. One call takes one encoding."""
    stored = storage(weight)
    if not isinstance(stored, Packed):
        return {"float32": KernelFormat(Codes.FP32), "bfloat16": KernelFormat(Codes.BF16)}.get(stored.dtype.name)
    form, size = stored.scheme.format, stored.scheme.block_size
    if form.bits == 8:
        return KernelFormat(Codes.INT8 if form.code_dtype == jnp.int8 else Codes.FP8, size)
    levels = form.levels or tuple(range(2**form.bits))
    return KernelFormat(Codes[f"TABLE{form.bits}"], size, levels + (0,) * (2**form.bits - len(levels)))


def has_gradients(weights: Sequence[Stored]) -> bool:
    if (known := encoding(weights[0])) is None:
        return False
    return all(size % _STRIDE == 0 for weight in weights for size in (*weight.shape, known.block_size))


def takes_int8(weight: Stored) -> bool:
    """Return whether int8 activations can multiply the weight. The levels of FP8 do not fit in a byte."""
    known = encoding(weight)
    if known is None or known.codes > Codes.INT8:
        return False
    return weight.shape[-1] % _STRIDE == 0 and known.block_size % _STRIDE == 0 and has_integer_products()


def matmul(x: Array, weights: Sequence[Stored], in_bf16: bool, in_int8: bool = False) -> list[Array]:
    results = [jax.ShapeDtypeStruct((*x.shape[:-1], weight.shape[0]), jnp.float32) for weight in weights]
    table, attributes = _format(weights[0], in_bf16)
    stored = [array for weight in weights for array in _arrays(weight)]
    in_int8 = in_int8 and takes_int8(weights[0])
    with flops_scope(_flops(x, results)):
        return list(kernel("matmul", results)(x, table, *stored, **attributes, in_int8=in_int8))


def input_gradient(cotangents: Sequence[Array], weights: Sequence[Stored], in_bf16: bool) -> Array:
    result = jax.ShapeDtypeStruct((*cotangents[0].shape[:-1], weights[0].shape[1]), jnp.float32)
    table, attributes = _format(weights[0], in_bf16)
    pairs = [array for dy, weight in zip(cotangents, weights, strict=True) for array in (dy, *_arrays(weight))]
    with flops_scope(_flops(result, cotangents)):
        return kernel("input_gradient", result)(table, *pairs, **attributes)


def weight_gradients(x: Array, cotangents: Sequence[Array], in_bf16: bool) -> list[Array]:
    results = [jax.ShapeDtypeStruct((cotangent.shape[-1], x.shape[-1]), jnp.float32) for cotangent in cotangents]
    with flops_scope(_flops(x, cotangents)):
        return kernel("weight_gradient", results)(x, *cotangents, in_bf16=in_bf16)


def _flops(x: Any, outputs: Sequence[Any]) -> int:
    return 2 * x.size * sum(output.shape[-1] for output in outputs)


def _arrays(weight: Stored) -> list[Any]:
    """Each weight has its own layer index, since a simulated one is a single matrix while others are stacks."""
    layer = weight.layer if isinstance(weight, Indexed) else np.int32(0)
    stored = storage(weight)
    if not isinstance(stored, Packed):
        return [layer, stored]
    return [layer, stored.codes, stored.scales, np.zeros(0, np.int8) if stored.zeros is None else stored.zeros]


def _format(weight: Stored, in_bf16: bool) -> tuple[np.ndarray, dict[str, Any]]:
    """Return the table of levels, and the call's attributes."""
    known = encoding(weight)
    assert known is not None
    attributes = {"codes": np.int64(known.codes), "block": np.int64(known.block_size), "in_bf16": in_bf16}
    return np.resize(np.array(known.levels, np.float32), 16), attributes
