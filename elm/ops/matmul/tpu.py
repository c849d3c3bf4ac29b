"""The fused product with a packed weight on TPUs."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from elm.ops.common import Ref, contract
from elm.ops.matmul.stored import Stored, one_layer
from elm.quant.format import QuantFormat
from elm.quant.packed import Packed, Scheme, fp32_zeros

_ROWS, _BYTES, TOKENS = 128, 128, 16


def supports(weight: Packed) -> bool:
    (rows, columns), block = weight.shape[-2:], weight.scheme.block_size
    tile = _BYTES * 8 // weight.scheme.format.bits
    return rows % _ROWS == 0 and columns % tile == 0 and tile % block == 0 and block >= 32


def product(x: Float[Array, "tokens in"], stored: Stored, precision: str, interpret: bool = False) -> Array:
    weight = one_layer(stored)
    assert isinstance(weight, Packed)
    # Plane p holds the inputs that meet each byte's p-th code, so that the kernel never has to interleave.
    planes = x.reshape(len(x), weight.codes.shape[-1], -1).transpose(2, 0, 1)
    (per_byte, tokens, width), rows = planes.shape, weight.shape[0]
    by_block = [weight.fp32_scales()] + ([] if weight.zeros is None else [fp32_zeros(weight.zeros)])
    by_tile = [part.reshape(rows, width // _BYTES, -1).swapaxes(0, 1) for part in by_block]
    return pl.pallas_call(
        partial(_kernel, scheme=weight.scheme, precision=precision),
        jax.ShapeDtypeStruct((tokens, rows), jnp.float32),
        grid=(tokens // TOKENS, rows // _ROWS),
        in_specs=[
            pl.BlockSpec((per_byte, TOKENS, width), lambda token, row: (0, token, 0)),
            pl.BlockSpec((_ROWS, width), lambda token, row: (row, 0)),
            [pl.BlockSpec((len(part), _ROWS, part.shape[2]), lambda token, row: (0, row, 0)) for part in by_tile],
        ],
        out_specs=pl.BlockSpec((TOKENS, _ROWS), lambda token, row: (token, row)),
        interpret=interpret,
        name="packed_product",
    )(planes, weight.codes, by_tile)


def _kernel(planes: Ref, codes: Ref, by_tile: list[Ref], products: Ref, *, scheme: Scheme, precision: str) -> None:
    tiles, _, blocks = by_tile[0].shape
    block, byte = (jax.lax.broadcasted_iota(jnp.int32, (1, blocks, _BYTES), axis) for axis in (1, 2))
    in_block = byte // (_BYTES // blocks) == block

    def add_tile(tile: Array, total: Array) -> Array:
        span = pl.ds(pl.multiple_of(tile * _BYTES, _BYTES), _BYTES)
        packed = codes[:, span].astype(jnp.int32)
        scale, *zero = (jnp.where(in_block, part[tile][:, :, None], 0).sum(1) for part in by_tile)
        for plane in range(planes.shape[0]):
            level = _levels_in_plane(scheme.format, packed, plane)
            level = level - zero[0] if zero else level
            total += contract("ti,oi->to", planes[plane, :, span], (level * scale).astype(planes.dtype), precision)
        return total

    products[...] = jax.lax.fori_loop(0, tiles, add_tile, jnp.zeros(products.shape, jnp.float32))


def _levels_in_plane(form: QuantFormat, packed: Array, plane: int) -> Array:
    """Decode each byte's code number `plane`. It uses 32 bits, as some TPUs lack narrower types."""
    codes = (packed >> plane * form.bits) & (2**form.bits - 1)
    if form.levels is not None:
        return _select(form.levels, codes, form.bits)
    if form.code_dtype == jnp.int8:
        return ((codes ^ 128) - 128 if form.bits == 8 else codes).astype(jnp.float32)
    # E4M3: a mantissa of 3 bits, with a leading 1 unless the exponent is 0.
    exponent, mantissa = (codes >> 3) & 15, codes & 7
    magnitude = jnp.where(exponent == 0, 2 * mantissa, (mantissa + 8) << exponent).astype(jnp.float32) / 1024
    return jnp.where(codes < 128, magnitude, -magnitude)


def _select(levels: tuple[float, ...], codes: Array, bits: int) -> Array:
    """Each bit of a code halves the levels that are left."""
    left = [jnp.full(codes.shape, level, jnp.float32) for level in (*levels, *[0] * (2**bits - len(levels)))]
    for bit in range(bits):
        is_set = codes & (1 << bit) != 0
        left = [jnp.where(is_set, odd, even) for even, odd in zip(left[::2], left[1::2], strict=True)]
    return left[0]
