"""Weights in blocks along their last axis, packed to their format's bits."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt8

from elm.quant.format import QuantFormat


@dataclass(frozen=True)
class Scheme:
    format: QuantFormat
    block_size: int


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """Codes fill each byte from its lowest bit. A row is padded to whole blocks, and then to whole bytes."""

    codes: UInt8[Array, "... bytes"]
    scales: Float[Array, "... blocks"]
    scheme: Scheme = field(metadata={"static": True})
    padding: int = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.scales.shape[:-1], self.scales.shape[-1] * self.scheme.block_size - self.padding

    @property
    def nbytes(self) -> int:
        return self.codes.size + 4 * self.scales.size

    def __getitem__(self, rows: Any) -> "Packed":
        return jax.tree.map(lambda part: part[rows], self)

    def dequantize(self) -> Float[Array, "..."]:
        bits, (*rows, columns) = self.scheme.format.bits, self.shape
        codes = (self.codes[..., None] >> _shifts(bits)) & (2**bits - 1)
        codes = codes.reshape(*rows, -1)[..., : columns + self.padding].reshape(*self.scales.shape, -1)
        return (self.scheme.format.decode(codes) * self.scales[..., None]).reshape(*rows, -1)[..., :columns]


@partial(jax.jit, static_argnums=1)
def pack(weight: Float[Array, "... columns"], scheme: Scheme) -> Packed:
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
