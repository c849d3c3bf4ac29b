"""llama.cpp's blocks as elm's codes, scales and zero points, in blocks of 32 weights."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf.quants import IQ4_NL, Q4_K

from elm.quant.format import QuantFormat
from elm.quant.imported import integers
from elm.quant.packed import Scheme

BLOCK = 32
FLOATS = (Type.F32, Type.F16, Type.BF16)
# The integer kernels take levels of up to 1. A power of two keeps them exact.
_IQ4_UNIT = 128


class Layout(NamedTuple):
    """Its functions take an array with a row for each of the type's own blocks."""

    scheme: Scheme
    codes: Callable[[np.ndarray], np.ndarray]
    """One in each byte."""
    scales: Callable[[np.ndarray], np.ndarray]
    offsets: Callable[[np.ndarray], np.ndarray] | None = None
    """What is added to each weight."""


def layout_of(kind: Type) -> Layout:
    return LAYOUTS.get(kind, LAYOUTS[Type.Q8_0])


def blocks_in(rows: np.ndarray, kind: Type) -> np.ndarray:
    """A type that the kernels cannot compute with is rounded to Q8_0, which is finer than any of them."""
    if kind not in LAYOUTS:
        rows, kind = gguf.quantize(gguf.dequantize(rows, kind), Type.Q8_0), Type.Q8_0
    return rows.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])


def scales_and_zeros(layout: Layout, blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    scales = layout.scales(blocks)
    if layout.offsets is None:
        return scales, None
    offsets = layout.offsets(blocks)
    # A zero point is offset / scale, so a block of scale 0 gets a tiny scale, at which its codes do not matter.
    scales = np.where(scales == 0, offsets * 2.0**-40, scales)
    return scales, -offsets / np.where(scales == 0, 1, scales)


def _half(blocks: np.ndarray, at: int = 0) -> np.ndarray:
    return blocks[:, at : at + 2].view(np.float16).astype(np.float32)


def _nibbles(start: int, run: int = 16) -> Callable[[np.ndarray], np.ndarray]:
    """A run of bytes holds that many weights in its low halves, and the next as many in its high ones."""

    def codes(blocks: np.ndarray) -> np.ndarray:
        runs = blocks[:, start:].reshape(-1, run)
        return np.concatenate([runs & 15, runs >> 4], axis=1)

    return codes


def _iq4_xs_scales(blocks: np.ndarray) -> np.ndarray:
    """Six bits for each 32 weights: the high two in one word, and the low four in the bytes after it."""
    place = np.arange(8)
    high = blocks[:, 2:4].view(np.uint16) >> 2 * place & 3
    low = blocks[:, 4 + place // 2] >> 4 * (place % 2) & 15
    return _IQ4_UNIT * _half(blocks) * ((high << 4 | low) - 32).astype(np.float32)


def _scheme(form: QuantFormat, scale_dtype: str) -> Scheme:
    return Scheme(form, BLOCK, scale_dtype, quant_method="gguf")


_WITH_OFFSETS = replace(_scheme(integers(4, symmetric=False), "float32"), zero_point=True, zero_dtype="float32")
_IQ4 = QuantFormat("iq4", 4, tuple(level / _IQ4_UNIT for level in IQ4_NL.kvalues))
LAYOUTS = {
    Type.Q8_0: Layout(_scheme(integers(8, symmetric=True), "float16"), lambda blocks: blocks[:, 2:], _half),
    Type.Q4_0: Layout(_scheme(integers(4, symmetric=True), "float16"), _nibbles(2), _half),
    Type.Q4_1: Layout(_WITH_OFFSETS, _nibbles(4), _half, lambda blocks: _half(blocks, 2)),
    Type.Q4_K: Layout(
        _WITH_OFFSETS,
        _nibbles(16, run=32),
        lambda blocks: _half(blocks) * Q4_K.get_scale_min(blocks[:, 4:16])[0],
        lambda blocks: -_half(blocks, 2) * Q4_K.get_scale_min(blocks[:, 4:16])[1],
    ),
    Type.IQ4_NL: Layout(_scheme(_IQ4, "float16"), _nibbles(2), lambda blocks: _IQ4_UNIT * _half(blocks)),
    Type.IQ4_XS: Layout(_scheme(_IQ4, "float32"), _nibbles(8), _iq4_xs_scales),
}
