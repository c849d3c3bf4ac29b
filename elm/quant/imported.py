"""Formats that other tools write. elm computes with them, and does not quantize to them."""

import jax.numpy as jnp

from elm.quant.format import QuantFormat, format_named

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
FP4 = QuantFormat("fp4", 4, (*_E2M1, *(-level for level in _E2M1)))
FP8 = QuantFormat("fp8", 8, None, code_dtype=jnp.float8_e4m3fn)


def unsigned(bits: int) -> QuantFormat:
    """Each code is its own level. A zero point goes with it."""
    return QuantFormat(f"uint{bits}", bits, None, code_dtype=jnp.uint8)


def symmetric(bits: int) -> QuantFormat:
    """Levels in even steps around 0. Below 8 bits the lowest has the code 0, and at 8 a code is a signed byte."""
    if bits == 8:
        return format_named("int8")
    half = 2 ** (bits - 1)
    return QuantFormat(f"int{bits}", bits, tuple(map(float, range(-half, half))))
