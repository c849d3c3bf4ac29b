"""Every form of attention, best first, and the one place that chooses among them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from elm.console import notice_once
from elm.ops.attention import cpu, cudnn, paged_reference, self_checks, tpu, xla
from elm.ops.attention.spec import Attended, CallSpec, Mask
from elm.parallel.hardware import compile_targets, compute_capability, shared_bytes


class Backend(NamedTuple):
    name: str
    supports: Callable[[CallSpec], bool]
    """Whether the back end takes a call. If so, it must be correct for every batch."""
    attend: Callable[..., Any]
    """(spec, q, k, v, mask) -> Attended, or over pages (spec, q, new rows, cache, layer, bias) -> (Attended, cache)."""
    unproven: bool = False
    """Whether the kernel must first agree with XLA on the device, because it has not been run on that hardware."""


def _with_wide_values(attend: Callable[..., Attended]) -> Callable[..., Attended]:
    """Pad the values, for a back end that needs one size for queries, keys and values."""

    def padded(spec: CallSpec, q: Array, k: Array, v: Array, mask: Mask) -> Attended:
        output, lse = attend(spec, q, k, jnp.pad(v, [(0, 0)] * 3 + [(0, q.shape[-1] - v.shape[-1])]), mask)
        return output[..., : v.shape[-1]], lse

    return padded


def _triton_supports(spec: CallSpec) -> bool:
    return spec.platform == "gpu" and spec.flash and not spec.paged and not spec.biased


def _mosaic_supports(spec: CallSpec) -> bool:
    width = spec.head_size + (spec.value_size or spec.head_size)
    return _triton_supports(spec) and _fits_mosaic(spec, width, width)


def _triton_supports_paged(spec: CallSpec) -> bool:
    # A latent is too wide for one program's registers.
    if spec.platform != "gpu" or not spec.paged or spec.latent:
        return False
    # Up to 4 GiB, Pallas counts an array's elements in signed 32 bits, which int8 overflows.
    return not (spec.kv_format and 2**31 < math.prod(spec.pool_shape) <= 2**32)


def _mosaic_supports_paged(spec: CallSpec) -> bool:
    if spec.platform != "gpu" or spec.page_size is None or spec.kv_format or spec.biased:
        return False
    whole_tiles = spec.head_size % 64 == 0 and (spec.page_size in (8, 16, 32) or spec.page_size % 64 == 0)
    # Before Hopper, each of four warps copies whole tiles of 8 by 64.
    even_copies = compute_capability() >= 9 or min(spec.page_size, 32) * spec.head_size % (4 * 8 * 64) == 0
    return whole_tiles and even_copies and _fits_mosaic(spec, spec.head_size, spec.head_size * (2 - spec.latent))


def _fits_mosaic(spec: CallSpec, kept_width: int, visited_width: int) -> bool:
    # The smallest blocking: 64 kept tokens with their weights, and 16 visited ones.
    fits = 2 * (64 * (kept_width + 64) + 16 * visited_width) <= shared_bytes(compute_capability())
    return fits and spec.dtype.itemsize == 2 and compute_capability() >= 8


def _attend_mosaic(spec: CallSpec, *arguments: Any) -> Any:
    # Imported here, since Pallas is slow to import. A JAX without this back end then only fails a self-check.
    from elm.ops.attention import flash, mosaic

    attend = mosaic.attend_paged if spec.paged else flash.attend
    return attend(mosaic.MosaicTiles(compute_capability()), spec, *arguments)


def _attend_triton(spec: CallSpec, *arguments: Any) -> Any:
    from elm.ops.attention import flash, triton

    if spec.paged:
        return triton.attend_paged(spec, *arguments)
    return flash.attend(triton.TritonTiles(spec.precision), spec, *arguments)


PLAIN = Backend("plain attention", xla.supports_plain, _with_wide_values(xla.attend_plain))
BACKENDS = (
    Backend("CPU attention", cpu.supports, _with_wide_values(cpu.attend)),
    Backend("cuDNN attention", cudnn.supports, cudnn.attend, unproven=True),
    Backend("Mosaic GPU attention", _mosaic_supports, _attend_mosaic, unproven=True),
    Backend("Triton attention", _triton_supports, _attend_triton, unproven=True),
    Backend("splash attention", tpu.supports_splash, _with_wide_values(tpu.attend_splash), unproven=True),
    Backend("blockwise attention", xla.supports_blockwise, _with_wide_values(xla.attend_blockwise)),
    PLAIN,
    Backend("CPU paged attention", cpu.supports_paged, cpu.attend_paged),
    Backend("Mosaic GPU paged attention", _mosaic_supports_paged, _attend_mosaic, unproven=True),
    Backend("Triton paged attention", _triton_supports_paged, _attend_triton, unproven=True),
    Backend("ragged paged attention", tpu.supports_paged, tpu.attend_paged, unproven=True),
    Backend("batched XLA paged attention", paged_reference.supports_batched, paged_reference.attend_batched),
    Backend("XLA paged attention", paged_reference.supports, paged_reference.attend),
)


def choose_backend(spec: CallSpec) -> Backend:
    for backend in BACKENDS:
        if not backend.supports(spec):
            continue
        if backend.attend is cudnn.attend and compile_targets():
            return backend._replace(attend=cudnn.attend_stand_in)
        if not backend.unproven or self_checks.passes(backend.name, backend.attend, spec):
            break
    if spec.platform != "cpu":
        notice_once(f"Using {backend.name}.")
    return backend
