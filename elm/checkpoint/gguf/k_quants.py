"""Encoders of Q4_K and Q6_K, which the `gguf` library only decodes.

A block of 256 weights has groups, each with a scale that is itself an integer times the block's f16 unit. Arrays here
are [weight, group, block], so that sums over a group run along whole vectors.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_BLOCK = 256
# One shape, so that it compiles once.
_BLOCKS_AT_ONCE = 1024
# Each trial stretches a group's range by this many levels.
_STRETCHES = np.linspace(-1, 1, 11, dtype=np.float32)


def encode_q4_k(rows: np.ndarray) -> np.ndarray:
    codes, scales, minimums, *units = _fit_blocks(_fit_q4, rows, group=32)
    # Six bits each: four groups have a byte of their own, whose top bits go to the other four.
    own = [each[:, :4] | each[:, 4:] >> 4 << 6 for each in (scales, minimums)]
    shared = scales[:, 4:] & 15 | minimums[:, 4:] << 4
    parts = *(unit.view(np.uint8) for unit in units), *own, shared, _packed(codes, bits=4, run=32)
    return np.concatenate(parts, axis=1).reshape(len(rows), -1)


def encode_q6_k(rows: np.ndarray) -> np.ndarray:
    codes, scales, unit = _fit_blocks(_fit_q6, rows, group=16)
    low, high = _packed(codes & 15, bits=4, run=64), _packed(codes >> 4, bits=2, run=32)
    return np.concatenate([low, high, scales.view(np.uint8), unit.view(np.uint8)], axis=1).reshape(len(rows), -1)


def _packed(codes: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Codes that lie `run` apart share a byte."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return np.bitwise_or.reduce(codes.reshape(-1, len(shifts), run) << shifts, axis=1).reshape(len(codes), -1)


def _fit_blocks(fit: Callable[..., tuple[Array, ...]], rows: np.ndarray, group: int) -> list[np.ndarray]:
    """Each of `fit`'s results, with a row for each block."""
    blocks = rows.reshape(-1, _BLOCK // group, group)
    padded = np.pad(blocks, ((0, -len(blocks) % _BLOCKS_AT_ONCE), (0, 0), (0, 0)))
    results = [fit(piece.T) for piece in np.split(padded, len(padded) // _BLOCKS_AT_ONCE)]
    joined = (np.concatenate([np.asarray(piece).T for piece in pieces]) for pieces in zip(*results, strict=True))
    return [np.ascontiguousarray(each[: len(blocks)]).reshape(len(blocks), -1) for each in joined]


def _ratio(top: Array, bottom: Array) -> Array:
    return jnp.where(bottom == 0, 0, top / bottom)


def _peak(x: Array) -> Array:
    """The value of the largest magnitude, with its sign."""
    return jnp.where(x.max(0) > -x.min(0), x.max(0), x.min(0))


def _best_trial(trial: Callable[[Array], tuple[Array, Array]]) -> Array:
    errors, fits = jax.lax.map(trial, _STRETCHES)
    return jnp.take_along_axis(fits, errors.argmin(0)[None, None], axis=0)[0]


def _in_units(values: Array, unit: Array, lowest: int, highest: int) -> tuple[Array, Array, Array]:
    """The unit in f16, the values as integers of it, and what those stand for."""
    unit = unit.astype(jnp.float16)
    counts = jnp.round(_ratio(values, unit.astype(jnp.float32))).clip(lowest, highest)
    return unit, counts, counts * unit.astype(jnp.float32)


@jax.jit
def _fit_q4(x: Array) -> tuple[Array, ...]:
    """A weight is scale * code - minimum. Least squares refit each trial, and favour large weights."""
    share = jnp.abs(x) + jnp.sqrt(jnp.square(x).mean(0))
    share = _ratio(share, share.sum(0))
    low, mean = jnp.minimum(x.min(0), 0), (share * x).sum(0)
    position = _ratio(x - low, x.max(0) - low)

    def trial(stretch: Array) -> tuple[Array, Array]:
        codes = jnp.round(position * (15 + stretch)).clip(0, 15)
        first, second, product = ((share * each).sum(0) for each in (codes, codes * codes, codes * x))
        spread = second - first * first
        # Where all codes are alike, the spread is only rounding noise.
        slope = jnp.where(spread > 1e-3, (product - first * mean) / spread, 0)
        minimum = jnp.maximum(slope * first - mean, 0)
        scale = jnp.maximum(_ratio(product + minimum * first, second), 0)
        return (share * jnp.square(scale * codes - minimum - x)).sum(0), jnp.stack([scale, minimum])

    scale, minimum = _best_trial(trial)
    scale_unit, scales, scale = _in_units(scale, scale.max(0) / 63, 0, 63)
    minimum_unit, minimums, minimum = _in_units(minimum, minimum.max(0) / 63, 0, 63)
    codes = jnp.round(_ratio(x + minimum, scale)).clip(0, 15)
    return *(each.astype(jnp.uint8) for each in (codes, scales, minimums)), scale_unit, minimum_unit


@jax.jit
def _fit_q6(x: Array) -> tuple[Array, ...]:
    """A weight is scale * (code - 32). The scale's sign puts the peak on the side that has one more level."""
    share, position = jnp.square(x), _ratio(x, -_peak(x))

    def trial(stretch: Array) -> tuple[Array, Array]:
        levels = jnp.round(position * (32 + stretch)).clip(-32, 31)
        scale = _ratio((share * levels * x).sum(0), (share * levels * levels).sum(0))
        return (share * jnp.square(scale * levels - x)).sum(0), scale[None]

    (scale,) = _best_trial(trial)
    unit, scales, scale = _in_units(scale, _peak(scale) / -128, -128, 127)
    codes = jnp.round(_ratio(x, scale)).clip(-32, 31) + 32
    return codes.astype(jnp.uint8), scales.astype(jnp.int8), unit
