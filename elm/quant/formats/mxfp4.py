"""MXFP4 of the Open Compute Project: 4-bit floats (E2M1), with a power of two for a scale (E8M0)."""

import jax.numpy as jnp
from jax import Array

from elm.quant.format import E8M0, Blocks, Encoding, QuantFormat, nearest

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def encode(blocks: Blocks, _: Array) -> Encoding:
    magnitudes = jnp.abs(blocks)
    # The standard's scale puts the largest magnitude between 4 and 8, and so may clip it to 6. The next one never does.
    standard = ((magnitudes.max(-1, keepdims=True).view(jnp.int32) >> 23) - 2).clip(1, 252)

    def units(exponent: Array) -> Array:
        return magnitudes * ((254 - exponent) << 23).view(jnp.float32)

    def error(units: Array) -> Array:
        # Errors in large weights cost a model most, so they count most.
        return jnp.square(units * (nearest(units, _MAGNITUDES, _MAGNITUDES) - units)).sum(-1, keepdims=True)

    # The error is in the fourth power of its units, and the next scale halves those.
    exponent = standard + (16 * error(units(standard + 1)) < error(units(standard)))
    codes = nearest(units(exponent), _MAGNITUDES, range(8)) + 8 * (blocks < 0)
    return Encoding(codes.astype(jnp.uint8), exponent.astype(E8M0))


FORMAT = QuantFormat("mxfp4", 4, (*_MAGNITUDES, *(-level for level in _MAGNITUDES)), encode, scale_dtype=E8M0)
