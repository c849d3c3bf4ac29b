"""What a format is, and the table of them."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int8, UInt8

Blocks = Float[Array, "... block"]
# A scale that is a byte is the exponent of an fp32 number, and so a power of two.
E8M0 = "uint8"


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
    """By code. With None a code is its own level, read as `code_dtype`."""
    encode: Callable[[Blocks, Bool[Array, "... block"]], Encoding] | None = None
    """From blocks, and which of their places are not padding. A format that is only imported has none."""
    code_dtype: DTypeLike = jnp.int8
    scale_dtype: str = "float32"
    zero_point: bool = False
    """With `scale_dtype`, it describes what `encode` returns. Another tool may store the same codes otherwise."""

    def decode(self, codes: UInt8[Array, "..."]) -> Float[Array, "..."]:
        return codes.view(self.code_dtype).astype(jnp.float32) if self.levels is None else look_up(self.levels, codes)

    def round(self, units: Float[Array, "..."]) -> UInt8[Array, "..."]:
        """The code of the nearest level."""
        if self.levels is not None:
            levels, codes = zip(*sorted((level, code) for code, level in enumerate(self.levels)), strict=True)
            return nearest(units, levels, codes).astype(jnp.uint8)
        if jnp.issubdtype(self.code_dtype, jnp.floating):
            top = float(jnp.finfo(self.code_dtype).max)
            return units.clip(-top, top).astype(self.code_dtype).view(jnp.uint8)
        low, high = (-127, 127) if self.bits == 8 else (0, 2**self.bits - 1)
        return jnp.round(units).clip(low, high).astype(jnp.int8).view(jnp.uint8)


def format_named(name: str) -> QuantFormat:
    return importlib.import_module(f"elm.quant.formats.{name}").FORMAT


def look_up(levels: tuple[float, ...], codes: Array) -> Array:
    """By comparison, which fuses and vectorises where a gather would not.

    `jnp.where` would broadcast each level, and JAX moves those arrays out of a scan, where they take memory.
    """
    return jnp.asarray(sum((codes == code).astype(jnp.float32) * level for code, level in enumerate(levels)))


def nearest(units: Array, levels: Sequence[float], outcomes: Sequence[float]) -> Array:
    """For each value, the outcome that goes with the nearest of the rising `levels`."""
    result = jnp.full_like(units, outcomes[0])
    for (below, above), outcome in zip(pairwise(levels), outcomes[1:], strict=True):
        result = jnp.where(units > (below + above) / 2, outcome, result)
    return result


def in_units(blocks: Blocks, scales: Array) -> Blocks:
    return blocks / jnp.where(scales == 0, 1, scales)


def mean_magnitude(blocks: Blocks, real: Array) -> Array:
    return jnp.abs(blocks).sum(-1, keepdims=True) / real.sum(-1, keepdims=True)
