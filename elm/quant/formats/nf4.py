"""NormalFloat 4, the code book of QLoRA (Dettmers et al., 2023), with a scale that is searched for."""

import jax
import jax.numpy as jnp
from jax import Array

from elm.quant.format import Blocks, Encoding, QuantFormat, in_units, nearest

LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
# Multiples of the largest magnitude. The code book is lopsided, so a negative scale is a second one for free.
_TRIALS = (1.0, -1.0, 0.95, -0.95, 1.05, -1.05)


def encode(blocks: Blocks, _: Array) -> Encoding:
    peak = jnp.abs(blocks).max(-1, keepdims=True)
    units = in_units(blocks, peak)
    # Errors in large weights cost a model most, so they count most.
    importance = jnp.square(units)

    def attempt(trial: Array) -> tuple[Array, Array]:
        levels = nearest(units * (1 / trial), LEVELS, LEVELS)
        overlap, norm = ((importance * levels * other).sum(-1, keepdims=True) for other in (units, levels))
        fitted = in_units(overlap, norm)
        return fitted, fitted * overlap

    fitted, explained = jax.lax.map(attempt, jnp.array(_TRIALS))
    best = explained.argmax(0)
    codes = nearest(units * (1 / jnp.array(_TRIALS)[best]), LEVELS, range(16)).astype(jnp.uint8)
    return Encoding(codes, peak * jnp.take_along_axis(fitted, best[None], axis=0)[0])


FORMAT = QuantFormat("nf4", 4, LEVELS, encode)
