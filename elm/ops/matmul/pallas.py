"""A fused product with a packed weight on GPU and TPU: each tile is unpacked on chip and never written to memory."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from elm.ops.contract import contract
from elm.ops.matmul import unpacked
from elm.ops.matmul.stored import Stored, one_layer
from elm.ops.scopes import flops_scope, kernel_scope
from elm.ops.self_check import noise, self_check
from elm.parallel.hardware import compile_targets
from elm.quant.format import QuantFormat, look_up
from elm.quant.packed import Packed, Scheme, abstract_packed

_ROWS, _BYTES, _TOKENS = 128, 128, 16
# With more tokens than this, unpacking once for the vendor's own product costs less than unpacking for each tile.
_MOST_TOKENS = 64


def matmul(x: Float[Array, "... in"], weights: Sequence[Stored], precision: str) -> list[Array]:
    products = []
    for weight in map(one_layer, weights):
        assert isinstance(weight, Packed)
        suits = x.size <= _MOST_TOKENS * x.shape[-1] and fits_tiles(weight)
        if suits and _works(weight.scheme, weight.shape, x.dtype, precision):
            with kernel_scope("fused packed product"), flops_scope(2 * x.size * weight.shape[0]):
                products.append(fused_product(x, weight, precision))
        else:
            products.append(unpacked.product(x, weight, precision))
    return products


def fits_tiles(weight: Packed) -> bool:
    rows, columns = weight.shape
    tile = _BYTES * 8 // weight.scheme.format.bits
    return (
        rows % _ROWS == 0
        and columns % tile == 0
        and tile % weight.scheme.block_size == 0
        and weight.scheme.block_size >= 32
        # Triton's offsets have 32 bits.
        and weight.codes.size <= 2**31
    )


def fused_product(x: Float[Array, "... in"], weight: Packed, precision: str, interpret: bool = False) -> Array:
    from jax.experimental import pallas as pl

    (rows, width), per_byte = weight.codes.shape, 8 // weight.scheme.format.bits
    flat = x.reshape(-1, width, per_byte)
    # Plane p holds the inputs that meet each byte's p-th code, so that the kernel never has to interleave.
    planes = jnp.pad(flat, ((0, -len(flat) % _TOKENS), (0, 0), (0, 0))).transpose(2, 0, 1)
    by_block = [weight.fp32_scales()] + ([] if weight.zeros is None else [weight.zeros.astype(jnp.float32)])
    by_tile = [part.reshape(rows, width // _BYTES, -1).swapaxes(0, 1) for part in by_block]
    products = pl.pallas_call(
        partial(_kernel, scheme=weight.scheme, precision=precision),
        jax.ShapeDtypeStruct((planes.shape[1], rows), jnp.float32),
        grid=(planes.shape[1] // _TOKENS, rows // _ROWS),
        in_specs=[
            pl.BlockSpec((per_byte, _TOKENS, width), lambda token, row: (0, token, 0)),
            pl.BlockSpec((_ROWS, width), lambda token, row: (row, 0)),
            [pl.BlockSpec((len(part), _ROWS, part.shape[2]), lambda token, row: (0, row, 0)) for part in by_tile],
        ],
        out_specs=pl.BlockSpec((_TOKENS, _ROWS), lambda token, row: (token, row)),
        compiler_params=_compiler_params(),
        interpret=interpret,
        name="packed_product",
    )(planes, weight.codes, by_tile)
    return products[: len(flat)].reshape(*x.shape[:-1], rows)


def _compiler_params() -> Any:
    if jax.default_backend() != "gpu" and not compile_targets():
        return None
    from jax.experimental.pallas import triton

    return triton.CompilerParams(num_warps=8, num_stages=2)


def _kernel(planes: Any, codes: Any, by_tile: list[Any], products: Any, *, scheme: Scheme, precision: str) -> None:
    from jax.experimental import pallas as pl

    bits, (tiles, _, blocks) = scheme.format.bits, by_tile[0].shape
    block, byte = (jax.lax.broadcasted_iota(jnp.int32, (1, blocks, _BYTES), axis) for axis in (1, 2))
    in_block = byte // (_BYTES // blocks) == block

    def add_tile(tile: Array, total: Array) -> Array:
        span = pl.ds(pl.multiple_of(tile * _BYTES, _BYTES), _BYTES)
        packed = codes[:, span].astype(jnp.int32)
        scale, *zero = (jnp.where(in_block, part[tile][:, :, None], 0).sum(1) for part in by_tile)
        for plane in range(8 // bits):
            level = _levels(scheme.format, (packed >> plane * bits) & (2**bits - 1))
            level = level - zero[0] if zero else level
            total += contract("ti,oi->to", planes[plane, :, span], (level * scale).astype(planes.dtype), precision)
        return total

    products[...] = jax.lax.fori_loop(0, tiles, add_tile, jnp.zeros(products.shape, jnp.float32))


def _levels(form: QuantFormat, codes: Array) -> Array:
    """From 32-bit integers, since not every accelerator has narrower types."""
    if form.levels is not None:
        return look_up(form.levels, codes)
    if form.code_dtype == jnp.int8:
        return ((codes ^ 128) - 128).astype(jnp.float32)
    # E4M3: a mantissa of 3 bits, with a leading 1 unless the exponent is 0.
    exponent, mantissa = (codes >> 3) & 15, codes & 7
    magnitude = jnp.where(exponent == 0, 2 * mantissa, (mantissa + 8) << exponent).astype(jnp.float32) / 1024
    return jnp.where(codes < 128, magnitude, -magnitude)


@cache
def _works(scheme: Scheme, shape: tuple[int, ...], dtype: np.dtype, precision: str) -> bool:
    """On a weight of the run's own shape. The number of tokens only sets the grid."""
    scheme = replace(scheme, scale_dtype="float32", reordered=False)
    abstract = abstract_packed(shape, scheme)

    def run(product: Any, rows: slice, seed: Array) -> Array:
        codes = noise(seed, abstract.codes.shape, jnp.uint8)
        # E4M3 has no number at the codes 127 and 255.
        codes = jnp.where(codes & 127 == 127, 0, codes)
        scales = noise(seed + 1, abstract.scales.shape, jnp.float32)
        zeros = noise(seed + 2, scales.shape, jnp.int8) & 3 if scheme.zero_point else None
        weight = replace(abstract, codes=codes, scales=scales, zeros=zeros)
        return product(noise(seed + 3, (19, shape[1]), dtype), weight[rows], precision)[:, last]

    # The reference unpacks only the rows that lie farthest in.
    last = slice(-2 * _ROWS, None)
    kernel, reference = partial(run, fused_product, slice(None)), partial(run, unpacked.product, last)
    return self_check(f"{scheme.format.name} product", kernel, reference, (np.uint32(0),), 2e-2)
