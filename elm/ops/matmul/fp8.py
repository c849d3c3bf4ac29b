"""FP8 weights times activations that are rounded to FP8, as FP8 checkpoints expect. Cards from Hopper on can do it."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from elm.ops.common import contract
from elm.ops.matmul.stored import Stored, packed_product, storage
from elm.ops.runtime import Runtime
from elm.quant.format import FP8, quantize_rows
from elm.quant.packed import Packed

FP8_BLOCK = 128


def multiplies_in_fp8(weight: Stored, runtime: Runtime) -> bool:
    packed = storage(weight)
    if not isinstance(packed, Packed) or packed.scheme.format != FP8 or packed.padding or packed.zeros is not None:
        return False
    return runtime.fp8_activations and packed.scheme.block_size % FP8_BLOCK == packed.shape[-2] % 64 == 0


def round_to_fp8(x: Float[Array, "tokens in"], block_size: int) -> tuple[Array, Float[Array, "tokens blocks"]]:
    """A token has a scale for each of the weight's blocks."""
    values, scales = quantize_rows(x.reshape(len(x), -1, block_size), FP8)
    return values.reshape(x.shape), scales


def rounded(x: Float[Array, "tokens in"], weight: Stored) -> Array:
    """Return the values that the FP8 product multiplies, in the dtype of `x`."""
    packed: Any = storage(weight)
    values, scales = round_to_fp8(x, packed.scheme.block_size)
    return (values.astype(jnp.float32) * scales.repeat(packed.scheme.block_size, axis=1)).astype(x.dtype)


def product(x: Float[Array, "tokens in"], weight: Packed) -> Float[Array, "tokens out"]:
    """Multiply in XLA. The vendor's FP8 product needs one scale for each row, which can then wait until the end."""
    if weight.scales.shape[1] > 1:
        return packed_product(rounded(x, weight), weight, "default")
    values, scales = round_to_fp8(x, weight.scheme.block_size)
    sums = contract("ti,oi->to", values, weight.codes.view(jnp.float8_e4m3fn), "highest")
    return sums * scales * weight.fp32_scales().T
