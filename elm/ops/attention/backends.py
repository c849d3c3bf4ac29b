"""Every form of attention, best first, and the one place that chooses among them."""

import math
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from elm.console import notice_once
from elm.ops.attention import cpu, cudnn, paged_reference, self_checks, tokamax, tpu, xla
from elm.ops.attention.spec import Attended, CallSpec, Mask
from elm.ops.self_check import has_mosaic_gpu
from elm.parallel.hardware import compile_targets, compute_capability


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


def _mosaic_supports(spec: CallSpec) -> bool:
    return spec.platform == "gpu" and spec.paged and has_mosaic_gpu() and _module("mosaic").supports(spec)


def _triton_supports(spec: CallSpec) -> bool:
    # A latent is too wide for one program's registers, and Ampere has no FP8.
    if spec.platform != "gpu" or not spec.paged or spec.latent:
        return False
    # Up to 4 GiB, Pallas counts an array's elements in signed 32 bits, which a quantized pool overflows.
    overflows = spec.kv_format and 2**31 < math.prod(spec.pool_shape) <= 2**32
    return compute_capability() >= (8.9 if spec.kv_format == "fp8" else 8) and not overflows


def _module(name: str) -> Any:
    """Import a kernel on use, since Pallas is slow to import."""
    return import_module(f"elm.ops.attention.{name}")


PLAIN = Backend("plain attention", xla.supports_plain, _with_wide_values(xla.attend_plain))
BACKENDS = (
    Backend("CPU attention", cpu.supports, _with_wide_values(cpu.attend)),
    Backend("cuDNN attention", cudnn.supports, cudnn.attend, unproven=True),
    Backend("tokamax attention", tokamax.supports, tokamax.attend, unproven=True),
    Backend("splash attention", tpu.supports_splash, _with_wide_values(tpu.attend_splash), unproven=True),
    Backend("blockwise attention", xla.supports_blockwise, _with_wide_values(xla.attend_blockwise)),
    PLAIN,
    Backend("CPU paged attention", cpu.supports_paged, cpu.attend_paged),
    Backend("Mosaic GPU paged attention", _mosaic_supports, lambda *a: _module("mosaic").attend(*a), unproven=True),
    Backend("Triton paged attention", _triton_supports, lambda *a: _module("triton").attend(*a), unproven=True),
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
