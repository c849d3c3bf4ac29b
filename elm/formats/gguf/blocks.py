"""llama.cpp's quantized blocks: reading them as elm's codes, scales and zero points, and encoding them for export."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import gguf
import jax
import jax.numpy as jnp
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf.quants import IQ4_NL, Q4_K
from jax import Array
from numpy.typing import ArrayLike

from elm.console import notice_once
from elm.layers.spec import ModelSpec
from elm.quant.format import QuantFormat, integers
from elm.quant.packed import Scheme

BLOCK = 32
FLOATS = (Type.F32, Type.F16, Type.BF16)
# The integer kernels take levels of up to 1. A power of two keeps them exact.
_IQ4_UNIT = 128

_IQ4 = QuantFormat("iq4", 4, tuple(level / _IQ4_UNIT for level in IQ4_NL.kvalues))

# A block of 256 weights has groups, each with a scale that is itself an integer times the block's f16 unit. Arrays here
# are [weight, group, block], so that sums over a group run along whole vectors.
_SUPER_BLOCK = 256
# One shape, so that it compiles once.
_BLOCKS_AT_ONCE = 1024
# Each trial stretches a group's range by this many levels.
_STRETCHES = np.linspace(-1, 1, 11, dtype=np.float32)

_VALUES_AT_ONCE = 2**22
# Small, and either sensitive or read by llama.cpp only as f32.
_EXACT = ("ffn_gate_inp", "ssm_conv1d", "position_embd")
_WITH_SMALLER_BLOCKS = {Type.Q4_K: Type.Q5_0, Type.Q6_K: Type.Q8_0}


class BlockLayout(NamedTuple):
    """How to read one GGML type. The functions take an array with a row for each of that type's blocks."""

    scheme: Scheme
    codes: Callable[[np.ndarray], np.ndarray]
    """Returns one code in each byte."""
    scales: Callable[[np.ndarray], np.ndarray]
    offsets: Callable[[np.ndarray], np.ndarray] | None = None
    """Returns the offset that is added to each weight."""


def layout_of(kind: Type) -> BlockLayout:
    return LAYOUTS.get(kind, LAYOUTS[Type.Q8_0])


def blocks_in(rows: np.ndarray, kind: Type) -> np.ndarray:
    """A type that the kernels cannot compute with is rounded to Q8_0, which is finer than any of them."""
    if kind not in LAYOUTS:
        rows, kind = gguf.quantize(gguf.dequantize(rows, kind), Type.Q8_0), Type.Q8_0
    return rows.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])


def scales_and_zeros(layout: BlockLayout, blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    scales = layout.scales(blocks)
    if layout.offsets is None:
        return scales, None
    offsets = layout.offsets(blocks)
    # A zero point is offset / scale, so a block of scale 0 gets a tiny scale, at which its codes do not matter.
    scales = np.where(scales == 0, offsets * 2.0**-40, scales)
    return scales, -offsets / np.where(scales == 0, 1, scales)


def _half(blocks: np.ndarray, offset: int = 0) -> np.ndarray:
    return blocks[:, offset : offset + 2].view(np.float16).astype(np.float32)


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
LAYOUTS = {
    Type.Q8_0: BlockLayout(_scheme(integers(8, symmetric=True), "float16"), lambda blocks: blocks[:, 2:], _half),
    Type.Q4_0: BlockLayout(_scheme(integers(4, symmetric=True), "float16"), _nibbles(2), _half),
    Type.Q4_1: BlockLayout(_WITH_OFFSETS, _nibbles(4), _half, lambda blocks: _half(blocks, 2)),
    Type.Q4_K: BlockLayout(
        _WITH_OFFSETS,
        _nibbles(16, run=32),
        lambda blocks: _half(blocks) * Q4_K.get_scale_min(blocks[:, 4:16])[0],
        lambda blocks: -_half(blocks, 2) * Q4_K.get_scale_min(blocks[:, 4:16])[1],
    ),
    Type.IQ4_NL: BlockLayout(_scheme(_IQ4, "float16"), _nibbles(2), lambda blocks: _IQ4_UNIT * _half(blocks)),
    Type.IQ4_XS: BlockLayout(_scheme(_IQ4, "float32"), _nibbles(8), _iq4_xs_scales),
}


def encode_q4_k(rows: np.ndarray, importance: ArrayLike = 1) -> np.ndarray:
    codes, scales, minimums, *units = _fit_blocks(_fit_q4, rows, importance, group=32)
    # Six bits each: four groups have a byte of their own, whose top bits go to the other four.
    first_four = [part[:, :4] | part[:, 4:] >> 4 << 6 for part in (scales, minimums)]
    shared = scales[:, 4:] & 15 | minimums[:, 4:] << 4
    parts = *(unit.view(np.uint8) for unit in units), *first_four, shared, _packed(codes, bits=4, run=32)
    return np.concatenate(parts, axis=1).reshape(len(rows), -1)


def encode_q6_k(rows: np.ndarray, importance: ArrayLike = 1) -> np.ndarray:
    codes, scales, unit = _fit_blocks(_fit_q6, rows, importance, group=16)
    low, high = _packed(codes & 15, bits=4, run=64), _packed(codes >> 4, bits=2, run=32)
    return np.concatenate([low, high, scales.view(np.uint8), unit.view(np.uint8)], axis=1).reshape(len(rows), -1)


def _packed(codes: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Codes that lie `run` apart share a byte."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return np.bitwise_or.reduce(codes.reshape(-1, len(shifts), run) << shifts, axis=1).reshape(len(codes), -1)


def _fit_blocks(fit: Callable[..., tuple], rows: np.ndarray, importance: ArrayLike, group: int) -> list[np.ndarray]:
    """Return each of `fit`'s results, with a row for each block. `importance` weights each column's error."""
    both = np.stack(np.broadcast_arrays(rows, importance), dtype=np.float32)
    blocks, count = both.reshape(2, -1, _SUPER_BLOCK // group, group), rows.size // _SUPER_BLOCK
    padded = np.pad(blocks, ((0, 0), (0, -count % _BLOCKS_AT_ONCE), (0, 0), (0, 0)))
    results = [fit(x.T, share.T) for x, share in np.split(padded, padded.shape[1] // _BLOCKS_AT_ONCE, axis=1)]
    joined = (np.concatenate([np.asarray(piece).T for piece in pieces]) for pieces in zip(*results, strict=True))
    return [np.ascontiguousarray(result[:count]).reshape(count, -1) for result in joined]


def _ratio(top: Array, bottom: Array) -> Array:
    return jnp.where(bottom == 0, 0, top / bottom)


def _peak(x: Array) -> Array:
    """Return the value of the largest magnitude, with its sign."""
    return jnp.where(x.max(0) > -x.min(0), x.max(0), x.min(0))


def _best_trial(trial: Callable[[Array], tuple[Array, Array]]) -> Array:
    errors, fits = jax.lax.map(trial, _STRETCHES)
    return jnp.take_along_axis(fits, errors.argmin(0)[None, None], axis=0)[0]


def _in_units(values: Array, unit: Array, lowest: int, highest: int) -> tuple[Array, Array, Array]:
    """Return the unit in f16, the values as integer multiples of it, and the rounded values."""
    unit = unit.astype(jnp.float16)
    counts = jnp.round(_ratio(values, unit.astype(jnp.float32))).clip(lowest, highest)
    return unit, counts, counts * unit.astype(jnp.float32)


@jax.jit
def _fit_q4(x: Array, importance: Array) -> tuple[Array, ...]:
    """A weight is scale * code - minimum. Least squares refit each trial, and favour large weights."""
    share = importance * (jnp.abs(x) + jnp.sqrt(jnp.square(x).mean(0)))
    share = _ratio(share, share.sum(0))
    low, mean = jnp.minimum(x.min(0), 0), (share * x).sum(0)
    position = _ratio(x - low, x.max(0) - low)

    def trial(stretch: Array) -> tuple[Array, Array]:
        codes = jnp.round(position * (15 + stretch)).clip(0, 15)
        first, second, product = ((share * array).sum(0) for array in (codes, codes * codes, codes * x))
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
    return *(array.astype(jnp.uint8) for array in (codes, scales, minimums)), scale_unit, minimum_unit


@jax.jit
def _fit_q6(x: Array, importance: Array) -> tuple[Array, ...]:
    """A weight is scale * (code - 32). The scale's sign puts the peak on the side that has one more level."""
    share, position = importance * jnp.square(x), _ratio(x, -_peak(x))

    def trial(stretch: Array) -> tuple[Array, Array]:
        levels = jnp.round(position * (32 + stretch)).clip(-32, 31)
        scale = _ratio((share * levels * x).sum(0), (share * levels * levels).sum(0))
        return (share * jnp.square(scale * levels - x)).sum(0), scale[None]

    (scale,) = _best_trial(trial)
    unit, scales, scale = _in_units(scale, _peak(scale) / -128, -128, 127)
    codes = jnp.round(_ratio(x, scale)).clip(-32, 31) + 32
    return codes.astype(jnp.uint8), scales.astype(jnp.int8), unit


_K_ENCODERS = {Type.Q4_K: encode_q4_k, Type.Q6_K: encode_q6_k}


def stored_type(name: str, shape: tuple[int, ...], kind: str, spec: ModelSpec) -> Type:
    """`kind` is the file's type, as `--gguf-type` names it."""
    parts = name.split(".")
    layer, role = (int(parts[1]), parts[2]) if parts[0] == "blk" else (None, parts[0])
    if len(shape) == 1 or role in _EXACT:
        return Type.F32
    # Four bits do far more harm in the lm_head than anywhere else.
    is_head = role == ("token_embd" if spec.head.tied else "output")
    if kind == "q4_k_m":
        stored = Type.Q6_K if is_head else _in_medium_mix(role, layer, spec)
    else:
        stored = Type.Q8_0 if kind == "q4_0" and is_head else Type[kind.upper()]
    while shape[-1] % (block := gguf.GGML_QUANT_SIZES[stored][0]):
        notice_once(f"Rows of {shape[-1]} values do not divide into blocks of {block}, so they take more bits.")
        stored = _WITH_SMALLER_BLOCKS.get(stored, Type.F16)
    return stored


def _in_medium_mix(role: str, layer: int | None, spec: ModelSpec) -> Type:
    """Q4_K_M: v_proj and down_proj are Q6_K in the first and last eighth of the layers, and every third between."""
    if spec.router and spec.router.num_experts == 8 and role in ("attn_k", "attn_v", "attn_output"):
        return Type.Q6_K if role == "attn_output" else Type.Q8_0
    if layer is None or role not in ("attn_v", "attn_qkv", "ffn_down", "ffn_down_exps"):
        return Type.Q4_K
    start, stop = len(spec.blocks) // 8, 7 * len(spec.blocks) // 8
    return Type.Q4_K if start <= layer < stop and (layer - start) % 3 != 2 else Type.Q6_K


def encoded(value: np.ndarray, stored: Type, importance: ArrayLike = 1) -> np.ndarray:
    if stored == Type.F32:
        return np.ascontiguousarray(value, np.float32)
    encode = partial(gguf.quantize, qtype=stored)
    if stored in _K_ENCODERS:
        encode = partial(_K_ENCODERS[stored], importance=importance)
    rows, step = value.reshape(-1, value.shape[-1]), max(1, _VALUES_AT_ONCE // value.shape[-1])
    pieces = [encode(np.ascontiguousarray(rows[i : i + step], np.float32)) for i in range(0, len(rows), step)]
    return np.concatenate(pieces).reshape(*value.shape[:-1], -1)
