"""The quantization formats: what one is, how each encodes a block of weights, and the table of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int8, UInt8

Blocks = Float[Array, "... block"]
# A scale that is a byte is the exponent of an fp32 number, and so a power of two.
E8M0 = "uint8"
# A zero point that is an unsigned byte counts sixteenths of a level.
SIXTEENTHS = "uint8"


class Encoding(NamedTuple):
    codes: UInt8[Array, "... block"]
    scales: Array
    zeros: Int8[Array, "... 1"] | None = None


@dataclass(frozen=True)
class QuantFormat:
    """A weight is its block's scale times the level of its code, less the block's zero point if it has one."""

    name: str
    bits: int
    levels: tuple[float, ...] | None
    """The level of each code. With None a code is its own level, read as `code_dtype`."""
    encode: Callable[[Blocks, Bool[Array, "... block"]], Encoding] | None = None
    """Encodes blocks, given which entries are not padding. It is None for a format that is only imported."""
    code_dtype: DTypeLike = jnp.int8
    scale_dtype: str = "float32"
    zero_point: bool = False
    """With `scale_dtype`, it describes what `encode` returns. Another tool may store the same codes otherwise."""

    def decode(self, codes: UInt8[Array, "..."]) -> Float[Array, "..."]:
        return codes.view(self.code_dtype).astype(jnp.float32) if self.levels is None else look_up(self.levels, codes)

    def round(self, units: Float[Array, "..."]) -> UInt8[Array, "..."]:
        """Return the code of the nearest level."""
        if self.levels is not None:
            levels, codes = zip(*sorted((level, code) for code, level in enumerate(self.levels)), strict=True)
            return nearest(units, levels, codes).astype(jnp.uint8)
        if jnp.issubdtype(self.code_dtype, jnp.floating):
            top = float(jnp.finfo(self.code_dtype).max)
            return units.clip(-top, top).astype(self.code_dtype).view(jnp.uint8)
        low, high = (-127, 127) if self.bits == 8 else (0, 2**self.bits - 1)
        return jnp.round(units).clip(low, high).astype(jnp.int8).view(jnp.uint8)


def look_up(levels: tuple[float, ...], codes: Array) -> Array:
    """Decode by comparison, which fuses and vectorises where a gather would not.

    `jnp.where` would broadcast each level, and JAX moves those arrays out of a scan, where they take memory.
    """
    return jnp.asarray(sum((codes == code).astype(jnp.float32) * level for code, level in enumerate(levels)))


def nearest(units: Array, levels: Sequence[float], outcomes: Sequence[float]) -> Array:
    """Return, for each value, the outcome that belongs to the nearest of the ascending `levels`."""
    result = jnp.full_like(units, outcomes[0])
    for (below, above), outcome in zip(pairwise(levels), outcomes[1:], strict=True):
        result = jnp.where(units > (below + above) / 2, outcome, result)
    return result


def in_units(blocks: Blocks, scales: Array) -> Blocks:
    return blocks / jnp.where(scales == 0, 1, scales)


def quantize_rows(rows: Blocks, form: QuantFormat) -> tuple[Array, Float[Array, "..."]]:
    """Round activations to an 8-bit format's dtype, with a scale that puts a row's largest value on the top level."""
    rows = rows.astype(jnp.float32)
    scales = jnp.abs(rows).max(-1) / (127 if form.code_dtype == jnp.int8 else float(jnp.finfo(form.code_dtype).max))
    return form.round(in_units(rows, scales[..., None])).view(form.code_dtype), scales


def _fitted_scale(units: Blocks, importance: Blocks, levels: Blocks) -> tuple[Array, Array]:
    """Return the weighted least-squares scale from `levels` to `units`, and how much of `units` it explains."""
    overlap, norm = ((importance * levels * other).sum(-1, keepdims=True) for other in (units, levels))
    fitted = in_units(overlap, norm)
    return fitted, fitted * overlap


def mean_magnitude(blocks: Blocks, real: Array) -> Array:
    return jnp.abs(blocks).sum(-1, keepdims=True) / real.sum(-1, keepdims=True)


def _encode_int8(blocks: Blocks, _: Array) -> Encoding:
    """255 even steps between a block's largest magnitude and its negative."""
    scales = jnp.abs(blocks).max(-1, keepdims=True) / 127
    return Encoding(jnp.round(in_units(blocks, scales)).astype(jnp.int8).view(jnp.uint8), scales)


# Where a block's largest magnitude may land: the top eight levels, which make up one octave.
_FP8_PEAKS = (448.0, 416.0, 384.0, 352.0, 320.0, 288.0, 256.0, 240.0)


def _encode_fp8(blocks: Blocks, _: Array) -> Encoding:
    """8-bit floats with 4 bits of exponent and 3 of mantissa (E4M3), with a scale that is searched for."""
    peak = jnp.abs(blocks).max(-1, keepdims=True)
    units = in_units(blocks, peak)

    def error(top: Array) -> Array:
        # Levels below the normal range add too little to the error to be worth rounding exactly.
        levels = jax.lax.reduce_precision(units * top, exponent_bits=8, mantissa_bits=3)
        return jnp.square(levels / top - units).sum(-1, keepdims=True)

    top = jnp.array(_FP8_PEAKS)[jax.lax.map(error, jnp.array(_FP8_PEAKS)).argmin(0)]
    return Encoding((units * top).astype(jnp.float8_e4m3fn).view(jnp.uint8), peak / top)


# Multiples of the step that just spans the block.
_INT4_TRIALS = (1.0, 0.98, 1.02, 0.96, 1.04, 0.94, 1.06, 0.92)


def _encode_int4(blocks: Blocks, _: Array) -> Encoding:
    """16 even steps across a block's range, with a zero point and a scale that is searched for."""
    peak = jnp.abs(blocks).max(-1, keepdims=True)
    units = in_units(blocks, peak)
    low, high = units.min(-1, keepdims=True).clip(max=0), units.max(-1, keepdims=True).clip(min=0)
    # Errors in large weights cost a model most, so they count most.
    importance = jnp.square(units)

    def attempt(trial: Array) -> tuple[Array, Array, Array]:
        step = trial * (high - low) / 15
        zeros = jnp.round(7.5 - in_units((high + low) / 2, step)).clip(0, 15)
        levels = _int4_codes(units, step, zeros) - zeros
        fitted, explained = _fitted_scale(units, importance, levels)
        return fitted, zeros, explained

    fitted, zeros, explained = jax.lax.map(attempt, jnp.array(_INT4_TRIALS))
    best = explained.argmax(0, keepdims=True)
    step, zeros = (jnp.take_along_axis(values, best, axis=0)[0] for values in (fitted, zeros))
    # XLA may skip a rounding that is only a cast to bf16 and back.
    scales = jax.lax.reduce_precision(peak * step, exponent_bits=8, mantissa_bits=7)
    codes = _int4_codes(blocks, scales, zeros)
    return Encoding(codes.astype(jnp.uint8), scales.astype(jnp.bfloat16), zeros.astype(jnp.int8))


def _int4_codes(blocks: Blocks, scales: Array, zeros: Array) -> Array:
    return (jnp.round(in_units(blocks, scales)) + zeros).clip(0, 15)


NF4_LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
# Multiples of the largest magnitude. The code book is lopsided, so a negative scale is a second one for free.
_NF4_TRIALS = (1.0, -1.0, 0.95, -0.95, 1.05, -1.05)


def _encode_nf4(blocks: Blocks, _: Array) -> Encoding:
    """NormalFloat 4, the code book of QLoRA (Dettmers et al., 2023), with a scale that is searched for."""
    peak = jnp.abs(blocks).max(-1, keepdims=True)
    units = in_units(blocks, peak)
    # Errors in large weights cost a model most, so they count most.
    importance = jnp.square(units)

    def attempt(trial: Array) -> tuple[Array, Array]:
        return _fitted_scale(units, importance, nearest(units * (1 / trial), NF4_LEVELS, NF4_LEVELS))

    fitted, explained = jax.lax.map(attempt, jnp.array(_NF4_TRIALS))
    best = explained.argmax(0)
    codes = nearest(units * (1 / jnp.array(_NF4_TRIALS)[best]), NF4_LEVELS, range(16)).astype(jnp.uint8)
    return Encoding(codes, peak * jnp.take_along_axis(fitted, best[None], axis=0)[0])


_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def _encode_mxfp4(blocks: Blocks, _: Array) -> Encoding:
    """MXFP4 of the Open Compute Project: 4-bit floats (E2M1), with a power of two for a scale (E8M0)."""
    magnitudes = jnp.abs(blocks)
    # The standard's scale puts the largest magnitude between 4 and 8, and so may clip it to 6. The next one never does.
    standard = ((magnitudes.max(-1, keepdims=True).view(jnp.int32) >> 23) - 2).clip(1, 252)

    def units(exponent: Array) -> Array:
        return magnitudes * ((254 - exponent) << 23).view(jnp.float32)

    def error(units: Array) -> Array:
        # Errors in large weights cost a model most, so they count most.
        return jnp.square(units * (nearest(units, _E2M1, _E2M1) - units)).sum(-1, keepdims=True)

    # The error is in the fourth power of its units, and the next scale halves those.
    exponent = standard + (16 * error(units(standard + 1)) < error(units(standard)))
    codes = nearest(units(exponent), _E2M1, range(8)) + 8 * (blocks < 0)
    return Encoding(codes.astype(jnp.uint8), exponent.astype(E8M0))


def _encode_ternary(blocks: Blocks, real: Array) -> Encoding:
    """-1, 0 or 1 times a block's mean magnitude, as in BitNet b1.58."""
    scales = mean_magnitude(blocks, real)
    return Encoding((jnp.round(in_units(blocks, scales)).clip(-1, 1) + 1).astype(jnp.uint8), scales)


def _encode_binary(blocks: Blocks, real: Array) -> Encoding:
    """A weight's sign times its block's mean magnitude."""
    return Encoding((blocks >= 0).astype(jnp.uint8), mean_magnitude(blocks, real))


FP8 = QuantFormat("fp8", 8, None, _encode_fp8, code_dtype=jnp.float8_e4m3fn)
NF4 = QuantFormat("nf4", 4, NF4_LEVELS, _encode_nf4)
# The keys are the values of `quantization.dtype`.
FORMATS = {
    "int8": QuantFormat("int8", 8, None, _encode_int8),
    "fp8": FP8,
    "int4": QuantFormat("int4", 4, None, _encode_int4, scale_dtype="bfloat16", zero_point=True),
    "nf4": NF4,
    "mxfp4": QuantFormat("mxfp4", 4, (*_E2M1, *(-level for level in _E2M1)), _encode_mxfp4, scale_dtype=E8M0),
    "ternary": QuantFormat("ternary", 2, (-1.0, 0.0, 1.0), _encode_ternary),
    "binary": QuantFormat("binary", 1, (-1.0, 1.0), _encode_binary),
}


def integers(bits: int, symmetric: bool) -> QuantFormat:
    """Return a format that other tools write. Below 8 bits the lowest level has code 0, and at 8 a code is signed."""
    if bits == 8:
        return FORMATS["int8"]
    if not symmetric:
        return QuantFormat(f"uint{bits}", bits, None)
    half = 2 ** (bits - 1)
    return QuantFormat(f"int{bits}", bits, tuple(map(float, range(-half, half))))
