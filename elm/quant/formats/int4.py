"""16 even steps across a block's range, with a zero point and a scale that is searched for."""

import jax
import jax.numpy as jnp
from jax import Array

from elm.quant.format import Blocks, Encoding, QuantFormat, in_units

# Multiples of the step that just spans the block.
_TRIALS = (1.0, 0.98, 1.02, 0.96, 1.04, 0.94, 1.06, 0.92)


def encode(blocks: Blocks, _: Array) -> Encoding:
    peak = jnp.abs(blocks).max(-1, keepdims=True)
    units = in_units(blocks, peak)
    low, high = units.min(-1, keepdims=True).clip(max=0), units.max(-1, keepdims=True).clip(min=0)
    # Errors in large weights cost a model most, so they count most.
    importance = jnp.square(units)

    def attempt(trial: Array) -> tuple[Array, Array, Array]:
        step = trial * (high - low) / 15
        zeros = jnp.round(7.5 - in_units((high + low) / 2, step)).clip(0, 15)
        levels = _codes(units, step, zeros) - zeros
        overlap, norm = ((importance * levels * other).sum(-1, keepdims=True) for other in (units, levels))
        fitted = in_units(overlap, norm)
        return fitted, zeros, fitted * overlap

    fitted, zeros, explained = jax.lax.map(attempt, jnp.array(_TRIALS))
    best = explained.argmax(0, keepdims=True)
    step, zeros = (jnp.take_along_axis(each, best, axis=0)[0] for each in (fitted, zeros))
    # XLA may skip a rounding that is only a cast to bf16 and back.
    scales = jax.lax.reduce_precision(peak * step, exponent_bits=8, mantissa_bits=7)
    codes = _codes(blocks, scales, zeros)
    return Encoding(codes.astype(jnp.uint8), scales.astype(jnp.bfloat16), zeros.astype(jnp.int8))


def _codes(blocks: Blocks, scales: Array, zeros: Array) -> Array:
    return (jnp.round(in_units(blocks, scales)) + zeros).clip(0, 15)


FORMAT = QuantFormat("int4", 4, None, encode, scale_dtype="bfloat16", zero_point=True)
