"""Which calls elm's own kernels for GPUs take.

Pallas is imported on use: it is slow to import, and a JAX without one of its back ends then only fails a self-check.
"""

import math
from typing import Any

from elm.ops.attention.spec import CallSpec
from elm.ops.attention.tiles import shared_bytes
from elm.parallel.hardware import compute_capability


def triton_supports(spec: CallSpec) -> bool:
    return spec.platform == "gpu" and spec.flash and not spec.paged and not spec.biased


def mosaic_supports(spec: CallSpec) -> bool:
    width = spec.head_size + (spec.value_size or spec.head_size)
    return triton_supports(spec) and _fits_mosaic(spec, width, width)


def triton_supports_paged(spec: CallSpec) -> bool:
    # A latent is too wide for one program's registers.
    if spec.platform != "gpu" or not spec.paged or spec.latent:
        return False
    # Up to 4 GiB, Pallas counts an array's elements in signed 32 bits, which int8 overflows.
    return not (spec.int8 and 2**31 < math.prod(spec.pool_shape) <= 2**32)


def mosaic_supports_paged(spec: CallSpec) -> bool:
    if spec.platform != "gpu" or spec.page_size is None or spec.int8 or spec.biased:
        return False
    whole_tiles = spec.head_size % 64 == 0 and (spec.page_size in (8, 16, 32) or spec.page_size % 64 == 0)
    # Before Hopper, each of four warps copies whole tiles of 8 by 64.
    even_copies = compute_capability() >= 9 or min(spec.page_size, 32) * spec.head_size % (4 * 8 * 64) == 0
    return whole_tiles and even_copies and _fits_mosaic(spec, spec.head_size, spec.head_size * (2 - spec.latent))


def _fits_mosaic(spec: CallSpec, kept_width: int, visited_width: int) -> bool:
    # The smallest blocking: 64 kept tokens with their weights, and 16 visited ones.
    fits = 2 * (64 * (kept_width + 64) + 16 * visited_width) <= shared_bytes(compute_capability())
    return fits and spec.dtype.itemsize == 2 and compute_capability() >= 8


def mosaic(spec: CallSpec, *arguments: Any) -> Any:
    from elm.ops.attention import flash, paged_mosaic
    from elm.ops.attention.tiles_mosaic import MosaicTiles

    return (paged_mosaic if spec.paged else flash).attend(MosaicTiles(compute_capability()), spec, *arguments)


def triton(spec: CallSpec, *arguments: Any) -> Any:
    from elm.ops.attention import flash, paged_triton
    from elm.ops.attention.tiles_triton import TritonTiles

    if spec.paged:
        return paged_triton.attend(spec, *arguments)
    return flash.attend(TritonTiles(spec.precision), spec, *arguments)
