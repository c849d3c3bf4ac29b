"""A format's levels inside a kernel, from 32-bit codes, since not every accelerator has narrower types."""

import jax
import jax.numpy as jnp
from jax import Array

from elm.quant.format import QuantFormat


def levels_in_plane(form: QuantFormat, packed: Array, plane: int) -> Array:
    """Of each byte's code number `plane`."""
    codes = (packed >> plane * form.bits) & (2**form.bits - 1)
    if form.levels is not None:
        return _select(form.levels, codes, form.bits)
    if form.code_dtype == jnp.int8:
        return _as_float(codes ^ 128) - 128 if form.bits == 8 else _as_float(codes)
    # E4M3: a mantissa of 3 bits, with a leading 1 unless the exponent is 0.
    exponent, mantissa = (codes >> 3) & 15, codes & 7
    magnitude = _as_float(jnp.where(exponent == 0, 2 * mantissa, (mantissa + 8) << exponent)) / 1024
    return jnp.where(codes < 128, magnitude, -magnitude)


def _select(levels: tuple[float, ...], codes: Array, bits: int) -> Array:
    """Each bit of a code halves the levels that are left."""
    left = [jnp.full(codes.shape, level, jnp.float32) for level in (*levels, *[0] * (2**bits - len(levels)))]
    for bit in range(bits):
        is_set = codes & (1 << bit) != 0
        left = [jnp.where(is_set, odd, even) for even, odd in zip(left[::2], left[1::2], strict=True)]
    return left[0]


def _as_float(natural: Array) -> Array:
    """As the mantissa of 2^23. A GPU's own conversion is several times slower."""
    return jax.lax.bitcast_convert_type(natural | 0x4B000000, jnp.float32) - 2.0**23
