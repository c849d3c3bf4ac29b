"""255 even steps between a block's largest magnitude and its negative."""

import jax.numpy as jnp
from jax import Array

from elm.quant.format import Blocks, Encoding, QuantFormat, in_units


def encode(blocks: Blocks, _: Array) -> Encoding:
    scales = jnp.abs(blocks).max(-1, keepdims=True) / 127
    return Encoding(jnp.round(in_units(blocks, scales)).astype(jnp.int8).view(jnp.uint8), scales)


FORMAT = QuantFormat("int8", 8, None, encode)
