"""The fused product with a packed weight on TPUs."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from elm.ops.common import Ref, contract
from elm.ops.matmul.pallas import levels_in_plane
from elm.ops.matmul.stored import Stored, one_layer
from elm.quant.packed import Packed, Scheme, fp32_zeros

_ROWS, _BYTES, _TOKENS = 128, 128, 16


def product(
    planes: Float[Array, "planes tokens bytes"], stored: Stored, precision: str, interpret: bool = False
) -> Float[Array, "tokens out"]:
    weight = one_layer(stored)
    assert isinstance(weight, Packed)
    (per_byte, tokens, width), rows = planes.shape, weight.shape[0]
    by_block = [weight.fp32_scales()] + ([] if weight.zeros is None else [fp32_zeros(weight.zeros)])
    by_tile = [part.reshape(rows, width // _BYTES, -1).swapaxes(0, 1) for part in by_block]
    return pl.pallas_call(
        partial(_kernel, scheme=weight.scheme, precision=precision),
        jax.ShapeDtypeStruct((tokens, rows), jnp.float32),
        grid=(tokens // _TOKENS, rows // _ROWS),
        in_specs=[
            pl.BlockSpec((per_byte, _TOKENS, width), lambda token, row: (0, token, 0)),
            pl.BlockSpec((_ROWS, width), lambda token, row: (row, 0)),
            [pl.BlockSpec((len(part), _ROWS, part.shape[2]), lambda token, row: (0, row, 0)) for part in by_tile],
        ],
        out_specs=pl.BlockSpec((_TOKENS, _ROWS), lambda token, row: (token, row)),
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
            level = levels_in_plane(scheme.format, packed, plane)
            level = level - zero[0] if zero else level
            total += contract("ti,oi->to", planes[plane, :, span], (level * scale).astype(planes.dtype), precision)
        return total

    products[...] = jax.lax.fori_loop(0, tiles, add_tile, jnp.zeros(products.shape, jnp.float32))
