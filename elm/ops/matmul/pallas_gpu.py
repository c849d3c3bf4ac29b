"""The fused product with a packed weight on GPUs, through Triton. It reads a layer where it lies in its stack."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float

from elm.ops.common import Ref
from elm.ops.matmul.pallas import levels_in_plane
from elm.ops.matmul.stored import Indexed, Stored, one_layer
from elm.quant.packed import Packed, Scheme, fp32_scales, fp32_zeros

_ROWS, _BYTES = 64, 128
# This keeps four programs on each of an H100's multiprocessors.
_PROGRAMS = 528
_MOST_SPLITS = 16


def product(
    planes: Float[Array, "planes tokens bytes"], stored: Stored, precision: str, interpret: bool = False
) -> Float[Array, "tokens out"]:
    """A weight has too few rows to fill a card, so its columns are split too (split-K)."""
    stack, layer = _in_stack(stored)
    (_, tokens, width), rows = planes.shape, stack.shape[1]
    wanted = min(max(_PROGRAMS * _ROWS // rows, 1), _MOST_SPLITS)
    splits = max(count for count in range(1, wanted + 1) if width // _BYTES % count == 0)
    return pl.pallas_call(
        partial(_kernel, scheme=stack.scheme, precision=precision),
        jax.ShapeDtypeStruct((splits, tokens, rows), jnp.float32),
        grid=(rows // _ROWS, splits),
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=3 if planes.dtype.itemsize == 2 else 1),
        interpret=interpret,
        name="packed_product",
    )(layer[None], planes, stack.codes, stack.scales, stack.zeros).sum(0)


def _in_stack(stored: Stored) -> tuple[Packed, Array]:
    # Up to 4 GiB, Pallas counts an array's elements in signed 32 bits.
    if isinstance(stored, Indexed) and isinstance(stored.stack, Packed) and stored.stack.codes.size <= 2**31:
        return stored.stack, jnp.asarray(stored.layer, jnp.int32)
    weight = one_layer(stored)
    assert isinstance(weight, Packed)
    return weight[None], jnp.int32(0)


def _kernel(
    layer: Ref, planes: Ref, codes: Ref, scales: Ref, zeros: Ref, sums: Ref, *, scheme: Scheme, precision: str
) -> None:
    per_byte, tokens, width = planes.shape
    blocks, tiles = _BYTES * per_byte // scheme.block_size, width // _BYTES // sums.shape[0]
    tile_rows, split = (layer[0], pl.ds(pl.program_id(0) * _ROWS, _ROWS)), pl.program_id(1)

    def by_byte(by_block: Array) -> Array:
        return jnp.broadcast_to(by_block[..., None], (_ROWS, blocks, _BYTES // blocks)).reshape(_ROWS, _BYTES)

    def add_tile(step: Array, total: Array) -> Array:
        tile = split * tiles + step
        span, its_blocks = pl.ds(pl.multiple_of(tile * _BYTES, _BYTES), _BYTES), pl.ds(tile * blocks, blocks)
        packed = codes[*tile_rows, span].astype(jnp.int32)
        scale = by_byte(fp32_scales(scales[*tile_rows, its_blocks]))
        zero = 0 if zeros is None else by_byte(fp32_zeros(zeros[*tile_rows, its_blocks]))
        for plane in range(per_byte):
            values = ((levels_in_plane(scheme.format, packed, plane) - zero) * scale).astype(planes.dtype)
            total += jnp.dot(values, planes[plane, :, span].T, precision=precision, preferred_element_type=jnp.float32)
        return total

    sums[split, :, tile_rows[1]] = jax.lax.fori_loop(0, tiles, add_tile, jnp.zeros((_ROWS, tokens), jnp.float32)).T
