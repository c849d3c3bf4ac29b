"""Adam with each moment in one byte.

A moment is a float with 3 bits of mantissa, whose exponent counts down from the largest of its row. Rows, unlike blocks
of a flattened weight, are the same on every mesh. A step changes the second moment by far less than the gap between
two codes, so rounding is stochastic: it is unbiased, where rounding to the nearest would never move.
"""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from elm.models.base import Weights
from elm.parallel.mesh import Axes

_DROPPED_BITS = 20
_CODES_PER_EXPONENT = 8
# Each row costs two more bytes, so a short last axis, such as a LoRA's rank, is not taken for it.
_SHORTEST_ROW = 32


class Adam8bitState(NamedTuple):
    steps: Array
    mu: dict[str, Array]
    mu_exponent: dict[str, Array]
    nu: dict[str, Array]
    nu_exponent: dict[str, Array]


@dataclass(frozen=True)
class _Format:
    signed: bool

    def encode(self, value: Array, row: tuple[int, ...], noise: Array) -> tuple[Array, Array]:
        magnitude = ((jnp.abs(value).view(jnp.uint32) + noise) >> _DROPPED_BITS).astype(jnp.int32)
        exponent = (magnitude.max(row, keepdims=True) // _CODES_PER_EXPONENT).astype(jnp.uint8)
        # Below the range, a mean becomes 0 and a square its smallest code. Neither makes an update larger.
        smallest = 0 if self.signed else (magnitude > 0).astype(jnp.int32)
        code = jnp.where(magnitude > 0, jnp.maximum(magnitude - self._offset(exponent), smallest), 0)
        return (jnp.where(value < 0, -code, code).astype(jnp.int8) if self.signed else code.astype(jnp.uint8)), exponent

    def decode(self, code: Array, exponent: Array) -> Array:
        code = code.astype(jnp.int32)
        magnitude = ((jnp.abs(code) + self._offset(exponent)) << _DROPPED_BITS).view(jnp.float32)
        return jnp.where(code == 0, 0, jnp.where(code < 0, -magnitude, magnitude))

    def _offset(self, exponent: Array) -> Array:
        return (exponent.astype(jnp.int32) + 1) * _CODES_PER_EXPONENT - 1 - (127 if self.signed else 255)


_MEAN, _SQUARE = _Format(signed=True), _Format(signed=False)


def scale_by_adam_8bit(b1: float, b2: float, eps: float, axes: Mapping[str, Axes]) -> optax.GradientTransformation:
    def stored(steps: Array, moments: Mapping[str, tuple[Array, Array]]) -> Adam8bitState:
        state = Adam8bitState(steps, {}, {}, {}, {})
        for name, (mean, square) in moments.items():
            row = _row_axis(mean.shape, len(axes[name]))
            first, second = _noise(mean.shape, steps, name)
            state.mu[name], state.mu_exponent[name] = _MEAN.encode(mean, row, first)
            state.nu[name], state.nu_exponent[name] = _SQUARE.encode(square, row, second)
        return state

    def init(weights: Weights) -> Adam8bitState:
        return stored(jnp.int32(0), {name: (jnp.zeros_like(weight),) * 2 for name, weight in weights.items()})

    def update(gradients: Weights, state: Adam8bitState, _: object = None) -> tuple[dict[str, Array], Adam8bitState]:
        steps, directions, moments = state.steps + 1, {}, {}
        for name, gradient in gradients.items():
            mean = b1 * _MEAN.decode(state.mu[name], state.mu_exponent[name]) + (1 - b1) * gradient
            square = b2 * _SQUARE.decode(state.nu[name], state.nu_exponent[name]) + (1 - b2) * jnp.square(gradient)
            directions[name] = mean / (1 - b1**steps) / (jnp.sqrt(square / (1 - b2**steps)) + eps)
            moments[name] = mean, square
        return directions, stored(steps, moments)

    return optax.GradientTransformation(init, update)


def _row_axis(shape: tuple[int, ...], num_axes: int) -> tuple[int, ...]:
    """Return the axis along which an exponent is shared. It is never the axis of stacked layers."""
    if not num_axes:
        return ()
    return (-1 if shape[-1] >= _SHORTEST_ROW else max(range(-num_axes, 0), key=shape.__getitem__),)


def _noise(shape: tuple[int, ...], steps: Array, name: str) -> tuple[Array, Array]:
    """Hash each index and the step into two random draws, as JAX's generator would cost more than the update."""
    word = (steps.astype(jnp.uint32) ^ np.uint32(zlib.crc32(name.encode()))) * np.uint32(0x9E3779B1)
    for axis in range(len(shape)):
        word = (word + jax.lax.broadcasted_iota(jnp.uint32, shape, axis)) * np.uint32(0x85EBCA6B)
        word ^= word >> 15
    word *= np.uint32(0xC2B2AE35)
    word ^= word >> 16
    half = np.uint32(0xFFFF)
    return (word & half) << (_DROPPED_BITS - 16), (word >> 16) << (_DROPPED_BITS - 16)
