"""-1, 0 or 1 times a block's mean magnitude, as in BitNet b1.58."""

import jax.numpy as jnp
from jax import Array

from elm.quant.format import Blocks, Encoding, QuantFormat, in_units, mean_magnitude


def encode(blocks: Blocks, real: Array) -> Encoding:
    scales = mean_magnitude(blocks, real)
    return Encoding((jnp.round(in_units(blocks, scales)).clip(-1, 1) + 1).astype(jnp.uint8), scales)


FORMAT = QuantFormat("ternary", 2, (-1.0, 0.0, 1.0), encode)
