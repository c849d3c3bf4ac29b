"""Weights in blocks along their last axis, packed to their format's bits."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt8

from elm.quant.format import QuantFormat

# A scale that is a byte is the exponent of an fp32 number, and so a power of two.
E8M0 = "uint8"


@dataclass(frozen=True)
class Scheme:
    format: QuantFormat
    block_size: int
    scale_dtype: str = "float32"
    zero_point: bool = False
    quant_method: str = "elm"
    """What packed the weight. It does not change how the weight is computed."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """Codes fill each byte from its lowest bit. A row is padded to whole blocks, and then to whole bytes."""

    codes: UInt8[Array, "... bytes"]
    scales: Float[Array, "... blocks"]
    scheme: Scheme = field(metadata={"static": True})
    padding: int = field(metadata={"static": True})
    zeros: UInt8[Array, "... blocks"] | None = None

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
            levels = levels - self.zeros[..., None].astype(jnp.float32)
        return (levels * self.fp32_scales()[..., None]).reshape(*rows, -1)[..., :columns]

    def fp32_scales(self) -> Float[Array, "... blocks"]:
        if self.scheme.scale_dtype == E8M0:
            return (self.scales.astype(jnp.uint32) << 23).view(jnp.float32)
        return self.scales.astype(jnp.float32)


def abstract_packed(shape: tuple[int, ...], scheme: Scheme) -> Packed:
    """The shapes that a weight takes once it is packed."""
    *rows, columns = shape
    blocks = -(-columns // scheme.block_size)
    width = -(-blocks * scheme.block_size * scheme.format.bits // 8)

    def part(size: int, dtype: str) -> Any:
        return jax.ShapeDtypeStruct((*rows, size), dtype)

    zeros = part(blocks, "uint8") if scheme.zero_point else None
    return Packed(part(width, "uint8"), part(blocks, scheme.scale_dtype), scheme, -columns % scheme.block_size, zeros)


@partial(jax.jit, static_argnums=1)
def pack(weight: Float[Array, "... columns"], scheme: Scheme) -> Packed:
    assert scheme.format.encode is not None
    *rows, columns = weight.shape
    blocks = _in_groups(weight.astype(jnp.float32), scheme.block_size)
    codes, scales = scheme.format.encode(blocks, _in_groups(jnp.ones(columns, bool), scheme.block_size))
    shifts = _shifts(scheme.format.bits)
    packed = (_in_groups(codes.reshape(*rows, -1), len(shifts)) << shifts).sum(-1, dtype=jnp.uint8)
    return Packed(packed, scales[..., 0], scheme, -columns % scheme.block_size)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def simulate(weight: Float[Array, "... columns"], scheme: Scheme) -> Float[Array, "... columns"]:
    """The packed weight's values in fp32. The gradient passes straight through."""
    return pack(weight, scheme).dequantize()


simulate.defjvp(lambda scheme, primals, tangents: (simulate(primals[0], scheme), tangents[0].astype(jnp.float32)))


def _shifts(bits: int) -> Array:
    return jnp.arange(0, 8, bits, dtype=jnp.uint8)


def _in_groups(x: Array, size: int) -> Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % size)]).reshape(*x.shape[:-1], -1, size)
