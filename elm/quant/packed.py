"""Weights in blocks along their last axis, packed to their format's bits."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32, Real, UInt8

from elm.quant.format import E8M0, FORMATS, SIXTEENTHS, QuantFormat


@dataclass(frozen=True)
class Scheme:
    format: QuantFormat
    block_size: int
    scale_dtype: str = "float32"
    zero_point: bool = False
    reordered: bool = False
    """Whether a block's columns lie all over the row, as GPTQ's `desc_act` leaves them."""
    quant_method: str = "elm"
    """The tool that packed the weight. It does not change how the weight is computed."""
    zero_dtype: str = "int8"
    """With float32 or `SIXTEENTHS`, a zero point may lie between two levels."""


def scheme_named(dtype: str, block_size: int, zero_dtype: str = "int8") -> Scheme:
    """Return the scheme with which elm itself packs a `quantization.dtype`."""
    form = FORMATS[dtype]
    return Scheme(form, block_size, form.scale_dtype, form.zero_point, zero_dtype=zero_dtype)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """Codes fill each byte from its lowest bit. A row is padded to whole blocks, and then to whole bytes."""

    codes: UInt8[Array, "... bytes"]
    scales: Float[Array, "... blocks"]
    scheme: Scheme = field(metadata={"static": True})
    padding: int = field(metadata={"static": True})
    zeros: Real[Array, "... blocks"] | None = None
    order: Int32[Array, "... copies columns"] | None = None
    """The column of each code in a row. It is repeated, so that it splits over devices as the rows do."""

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.scales.shape[:-1], self.scales.shape[-1] * self.scheme.block_size - self.padding

    @property
    def nbytes(self) -> int:
        return sum(part.size * part.dtype.itemsize for part in jax.tree.leaves(self))

    def __getitem__(self, rows: Any) -> "Packed":
        return jax.tree.map(lambda part: part[rows], self)

    def dequantize(self) -> Float[Array, "..."]:
        bits, (*rows, columns) = self.scheme.format.bits, self.shape
        codes = (self.codes[..., None] >> _shifts(bits)) & (2**bits - 1)
        codes = codes.reshape(*rows, -1)[..., : columns + self.padding].reshape(*self.scales.shape, -1)
        levels = self.scheme.format.decode(codes)
        if self.zeros is not None:
            levels = levels - fp32_zeros(self.zeros)[..., None]
        values = (levels * self.fp32_scales()[..., None]).reshape(*rows, -1)[..., :columns]
        if self.order is None:
            return values
        return jnp.take_along_axis(jnp.asarray(values), jnp.argsort(self.order[..., :1, :]), -1)

    def fp32_scales(self) -> Float[Array, "... blocks"]:
        return fp32_scales(self.scales)


def fp32_scales(scales: Array) -> Array:
    return (scales.astype(jnp.uint32) << 23).view(jnp.float32) if scales.dtype == E8M0 else scales.astype(jnp.float32)


def fp32_zeros(zeros: Array) -> Array:
    return zeros.astype(jnp.float32) / 16 if zeros.dtype == SIXTEENTHS else zeros.astype(jnp.float32)


def abstract_packed(shape: tuple[int, ...], scheme: Scheme) -> Packed:
    """Return the shapes that a weight takes once it is packed."""
    *rows, columns = shape
    blocks = -(-columns // scheme.block_size)
    width = -(-blocks * scheme.block_size * scheme.format.bits // 8)

    def part(size: int, dtype: str) -> Any:
        return jax.ShapeDtypeStruct((*rows, size), dtype)

    codes, scales = part(width, "uint8"), part(blocks, scheme.scale_dtype)
    zeros = part(blocks, scheme.zero_dtype) if scheme.zero_point else None
    order: Any = None
    if scheme.reordered:
        order = jax.ShapeDtypeStruct((*rows[:-1], order_copies(rows[-1]), columns), "int32")
    return Packed(codes, scales, scheme, -columns % scheme.block_size, zeros, order)


def order_copies(rows: int) -> int:
    """Return how often `Packed.order` is repeated, which is the most ways that the weight's rows can be split."""
    return math.gcd(rows, 8)


@partial(jax.jit, static_argnums=1)
def pack(weight: Float[Array, "... columns"], scheme: Scheme) -> Packed:
    assert scheme.format.encode is not None
    *rows, columns = weight.shape
    blocks = _in_groups(weight.astype(jnp.float32), scheme.block_size)
    codes, scales, zeros = scheme.format.encode(blocks, _in_groups(jnp.ones(columns, bool), scheme.block_size))
    return from_codes(
        codes.reshape(*rows, -1), scales[..., 0], None if zeros is None else zeros[..., 0], scheme, columns
    )


def from_codes(
    codes: UInt8[Array, "... padded"], scales: Array, zeros: Array | None, scheme: Scheme, columns: int
) -> Packed:
    """Pack codes that take one byte each. `zeros` count levels."""
    if zeros is not None:
        zeros = (zeros * 16.0 if scheme.zero_dtype == SIXTEENTHS else zeros).astype(scheme.zero_dtype)
    shifts = _shifts(scheme.format.bits)
    packed = (_in_groups(codes, len(shifts)) << shifts).sum(-1, dtype=jnp.uint8)
    return Packed(packed, scales, scheme, -columns % scheme.block_size, zeros)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def simulate(weight: Float[Array, "... columns"], scheme: Scheme) -> Float[Array, "... columns"]:
    """Return the quantized weight's values in fp32. The gradient passes straight through."""
    return pack(weight, scheme).dequantize()


simulate.defjvp(lambda scheme, primals, tangents: (simulate(primals[0], scheme), tangents[0].astype(jnp.float32)))


def _shifts(bits: int) -> Array:
    return jnp.arange(0, 8, bits, dtype=jnp.uint8)


def _in_groups(x: Array, size: int) -> Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % size)]).reshape(*x.shape[:-1], -1, size)
