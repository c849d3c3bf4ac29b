"""A fused product with a packed weight on GPU and TPU: each tile is unpacked on chip and never written to memory."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from importlib import import_module

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from elm.ops.matmul.stored import BLOCK_VALUES, Indexed, Stored, one_layer, packed_product, storage
from elm.ops.scopes import flops_scope, kernel_scope
from elm.ops.self_check import noise, self_check
from elm.quant.format import E8M0, QuantFormat
from elm.quant.packed import Packed, Scheme, abstract_packed

# Each kernel's tiles divide these.
_ROWS, _BYTES = 128, 128
# With more tokens than this, unpacking once for the vendor's own product costs less than unpacking for each tile.
_MOST_TOKENS = 64


def matmul(x: Float[Array, "... in"], weights: Sequence[Stored], precision: str, platform: str) -> list[Array]:
    products, tokens = [], x.size // x.shape[-1]
    for weight in weights:
        packed = storage(weight)
        assert isinstance(packed, Packed)
        suits = tokens <= _MOST_TOKENS and fits_tiles(packed)
        if suits and _works(platform, packed.scheme, weight.shape, _padded(tokens), x.dtype, precision):
            with kernel_scope("fused packed product"), flops_scope(2 * x.size * weight.shape[0]):
                products.append(fused_product(platform, x, weight, precision))
        else:
            products.append(_in_xla(x, weight, precision))
    return products


def fits_tiles(weight: Packed) -> bool:
    rows, columns = weight.shape[-2:]
    tile = _BYTES * 8 // weight.scheme.format.bits
    return (
        rows % _ROWS == 0
        and columns % tile == 0
        and tile % weight.scheme.block_size == 0
        and weight.scheme.block_size >= 32
        # Triton's offsets have 32 bits.
        and rows * weight.codes.shape[-1] <= 2**31
    )


def fused_product(
    platform: str, x: Float[Array, "... in"], weight: Stored, precision: str, interpret: bool = False
) -> Array:
    packed = storage(weight)
    assert isinstance(packed, Packed)
    flat = x.reshape(-1, packed.codes.shape[-1], 8 // packed.scheme.format.bits)
    # Plane p holds the inputs that meet each byte's p-th code, so that the kernel never has to interleave.
    planes = jnp.pad(flat, ((0, _padded(len(flat)) - len(flat)), (0, 0), (0, 0))).transpose(2, 0, 1)
    kernel = import_module(f"elm.ops.matmul.pallas_{platform}")  # Pallas is slow to import.
    return kernel.product(planes, weight, precision, interpret)[: len(flat)].reshape(*x.shape[:-1], -1)


def _padded(tokens: int) -> int:
    return max(16, 1 << (tokens - 1).bit_length())


def _in_xla(x: Array, stored: Stored, precision: str) -> Array:
    weight = one_layer(stored)
    assert isinstance(weight, Packed)
    return packed_product(x, weight, precision)


@cache
def _works(platform: str, scheme: Scheme, shape: tuple[int, ...], tokens: int, dtype: np.dtype, precision: str) -> bool:
    """Self-check the kernel on a weight of the run's shape, as the last layer of a stack."""
    layers = 1 if shape[0] * shape[1] > BLOCK_VALUES else 2
    abstract = abstract_packed((layers, *shape), replace(scheme, reordered=False))

    def run(product: Callable[..., Array], rows: slice, seed: Array) -> Array:
        codes = noise(seed, abstract.codes.shape, jnp.uint8)
        # E4M3 has no number at the codes 127 and 255.
        codes = jnp.where(codes & 127 == 127, 0, codes)
        scales = noise(seed + 1, abstract.scales.shape, abstract.scales.dtype)
        scales = 124 + (scales & 3) if scheme.scale_dtype == E8M0 else scales
        zeros = (noise(seed + 2, scales.shape, jnp.int8) & 3).astype(scheme.zero_dtype) if scheme.zero_point else None
        stack = replace(abstract, codes=codes, scales=scales, zeros=zeros)[:, rows]
        x = noise(seed + 3, (tokens, shape[1]), dtype)
        return product(x, Indexed(stack, jnp.int32(layers - 1)), precision)[:, last]

    # The reference unpacks only the rows that lie farthest in.
    last = slice(-2 * _ROWS, None)
    kernel, reference = partial(run, partial(fused_product, platform), slice(None)), partial(run, _in_xla, last)
    return self_check(f"{scheme.format.name} product", kernel, reference, (np.uint32(0),), 2e-2)


def levels_in_plane(form: QuantFormat, packed: Array, plane: int) -> Array:
    """Decode each byte's code number `plane` in a kernel. It uses 32 bits, as some devices lack narrower types."""
    codes = (packed >> plane * form.bits) & (2**form.bits - 1)
    if form.levels is not None:
        return _select(form.levels, codes, form.bits)
    if form.code_dtype == jnp.int8:
        return _as_float(codes ^ 128) - 128 if form.bits == 8 else _as_float(codes)
    # E4M3: a mantissa of 3 bits, with a leading 1 unless the exponent is 0.
    exponent, mantissa = (codes >> 3) & 15, codes & 7
    magnitude = _as_float(jnp.where(exponent == 0, 2 * mantissa, (mantissa + 8) << exponent)) / 1024
    return jnp.where(codes < 128, magnitude, -magnitude)


def _select(levels: tuple[float, ...], codes: Array, bits: int) -> Array:
    """Each bit of a code halves the levels that are left."""
    left = [jnp.full(codes.shape, level, jnp.float32) for level in (*levels, *[0] * (2**bits - len(levels)))]
    for bit in range(bits):
        is_set = codes & (1 << bit) != 0
        left = [jnp.where(is_set, odd, even) for even, odd in zip(left[::2], left[1::2], strict=True)]
    return left[0]


def _as_float(natural: Array) -> Array:
    """Convert through the mantissa of 2^23, since a GPU's own conversion is several times slower."""
    return jax.lax.bitcast_convert_type(natural | 0x4B000000, jnp.float32) - 2.0**23
