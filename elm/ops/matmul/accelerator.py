"""Choose how a GPU or a TPU multiplies by a packed weight. Its kernels unpack on the chip, and write nothing back."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from elm.ops.matmul import fp8
from elm.ops.matmul.stored import BLOCK_VALUES, Indexed, Stored, one_layer, packed_product, storage
from elm.ops.runtime import Runtime
from elm.ops.scopes import flops_scope, kernel_scope
from elm.ops.self_check import has_mosaic_gpu, noise, noisy_weight, self_check
from elm.quant.packed import Packed, Scheme, abstract_packed

# With more tokens than this, unpacking once for the vendor's own product costs less than unpacking for each tile.
MOST_TOKENS = {"gpu": 512, "tpu": 64}


def matmul(x: Float[Array, "... in"], weights: Sequence[Stored], runtime: Runtime) -> list[Array]:
    flat = x.reshape(-1, x.shape[-1])
    return [_product(flat, weight, runtime).reshape(*x.shape[:-1], -1) for weight in weights]


def _product(x: Array, weight: Stored, runtime: Runtime) -> Array:
    packed, in_fp8 = storage(weight), fp8.multiplies_in_fp8(weight, runtime)
    assert isinstance(packed, Packed)
    # The vendor's FP8 product has no scales for blocks.
    suits = len(x) <= MOST_TOKENS[runtime.layout.platform] or (in_fp8 and packed.scales.shape[-1] > 1)
    if suits and (tile := _tile(len(x), packed, runtime)) and _works(packed.scheme, weight.shape, tile, runtime):
        name = "FP8 product" if in_fp8 else "fused packed product"
        with kernel_scope(name), flops_scope(2 * x.size * weight.shape[0]):
            return _fused(tile, jnp.pad(x, ((0, -len(x) % tile), (0, 0))), weight, runtime)[: len(x)]
    return _in_xla(x, weight, runtime)


def _tile(tokens: int, weight: Packed, runtime: Runtime) -> int | None:
    """Return the kernel's tile of tokens, if there is one for this weight. Pallas is slow to import."""
    if runtime.layout.platform == "tpu":
        from elm.ops.matmul import tpu

        return tpu.TOKENS if tpu.supports(weight) else None
    if not has_mosaic_gpu():
        return None
    from elm.ops.matmul import mosaic

    return mosaic.tile_size(tokens) if mosaic.supports(weight, runtime.dtype) else None


def _fused(tile: int, x: Array, weight: Stored, runtime: Runtime) -> Array:
    if runtime.layout.platform == "tpu":
        from elm.ops.matmul import tpu

        return tpu.product(x, weight, runtime.precision)
    from elm.ops.matmul import mosaic

    stack, layer = (weight.stack, weight.layer) if isinstance(weight, Indexed) else (weight[None], 0)
    tiles = len(x) // tile
    in_fp8 = fp8.multiplies_in_fp8(weight, runtime)
    return mosaic.product(x, stack, jnp.full(tiles, layer), jnp.int32(tiles), in_fp8=in_fp8)


def _in_xla(x: Array, stored: Stored, runtime: Runtime) -> Array:
    weight = one_layer(stored)
    assert isinstance(weight, Packed)
    if fp8.multiplies_in_fp8(weight, runtime):
        return fp8.product(x, weight)
    return packed_product(x, weight, runtime.precision)


@cache
def _works(scheme: Scheme, shape: tuple[int, ...], tile: int, runtime: Runtime) -> bool:
    """Self-check the kernel on a weight of the run's shape, as the last layer of a stack."""
    layers = 1 if shape[0] * shape[1] > BLOCK_VALUES else 2
    abstract = abstract_packed((layers, *shape), replace(scheme, reordered=False))
    # The reference unpacks only the rows that lie farthest in.
    last = slice(-256, None)

    def run(product: Callable[[Array, Stored, Runtime], Array], rows: slice, seed: Array) -> Array:
        weight = Indexed(noisy_weight(seed, abstract)[:, rows], jnp.int32(layers - 1))
        return product(noise(seed + 3, (tile, shape[1]), runtime.dtype), weight, runtime)[:, last]

    kernel, reference = partial(run, partial(_fused, tile), slice(None)), partial(run, _in_xla, last)
    return self_check(f"{scheme.format.name} product", kernel, reference, (np.uint32(0),), 2e-2)
