"""A weight's sign times its block's mean magnitude."""

import jax.numpy as jnp
from jax import Array

from elm.quant.format import Blocks, Encoding, QuantFormat, mean_magnitude


def encode(blocks: Blocks, real: Array) -> Encoding:
    return Encoding((blocks >= 0).astype(jnp.uint8), mean_magnitude(blocks, real))


FORMAT = QuantFormat("binary", 1, (-1.0, 1.0), encode)
