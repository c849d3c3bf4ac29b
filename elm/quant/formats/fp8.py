"""8-bit floats with 4 bits of exponent and 3 of mantissa (E4M3), with a scale that is searched for."""

import jax
import jax.numpy as jnp
from jax import Array

from elm.quant.format import Blocks, Encoding, QuantFormat, in_units

# Where a block's largest magnitude may land: the top eight levels, which make up one octave.
_PEAKS = (448.0, 416.0, 384.0, 352.0, 320.0, 288.0, 256.0, 240.0)


def encode(blocks: Blocks, _: Array) -> Encoding:
    peak = jnp.abs(blocks).max(-1, keepdims=True)
    units = in_units(blocks, peak)

    def error(top: Array) -> Array:
        # Levels below the normal range add too little to the error to be worth rounding exactly.
        levels = jax.lax.reduce_precision(units * top, exponent_bits=8, mantissa_bits=3)
        return jnp.square(levels / top - units).sum(-1, keepdims=True)

    top = jnp.array(_PEAKS)[jax.lax.map(error, jnp.array(_PEAKS)).argmin(0)]
    return Encoding((units * top).astype(jnp.float8_e4m3fn).view(jnp.uint8), peak / top)


FORMAT = QuantFormat("fp8", 8, None, encode, code_dtype=jnp.float8_e4m3fn)
