"""Every form of attention, best first, and the one place that chooses among them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from elm.console import notice_once
from elm.ops.attention import blockwise, cpu, cudnn, gpu, paged_reference, reference, self_checks, splash, stand_in
from elm.ops.attention.spec import Attended, CallSpec, Mask
from elm.parallel.hardware import compile_targets


class Backend(NamedTuple):
    name: str
    supports: Callable[[CallSpec], bool]
    """It must then be right for every batch."""
    attend: Callable[..., Any]
    """(spec, q, k, v, mask) -> Attended, or over pages (spec, q, new rows, cache, layer, bias) -> (Attended, cache)."""
    unproven: bool = False
    """A kernel that has not been run on its hardware is used only if it agrees with XLA there."""


def _with_wide_values(attend: Callable[..., Attended]) -> Callable[..., Attended]:
    """For a back end that takes one size for queries, keys and values."""

    def padded(spec: CallSpec, q: Array, k: Array, v: Array, mask: Mask) -> Attended:
        output, lse = attend(spec, q, k, jnp.pad(v, [(0, 0)] * 3 + [(0, q.shape[-1] - v.shape[-1])]), mask)
        return output[..., : v.shape[-1]], lse

    return padded


def _tpu_supports(spec: CallSpec) -> bool:
    plain = spec.scoring.causal and not (
        spec.int8 or spec.latent or spec.biased or spec.needs_lse or spec.scoring.chunked
    )
    return spec.platform == "tpu" and spec.paged and plain


def _tpu_attend(*arguments: Any) -> Any:
    from elm.ops.attention import paged_tpu  # Pallas is slow to import.

    return paged_tpu.attend(*arguments)


def _batched_supports(spec: CallSpec) -> bool:
    return spec.paged and spec.platform != "cpu"


PLAIN = Backend("plain attention", reference.supports, _with_wide_values(reference.attend))
BACKENDS = (
    Backend("CPU attention", cpu.supports, _with_wide_values(cpu.attend)),
    Backend("cuDNN attention", cudnn.supports, cudnn.attend, unproven=True),
    Backend("Mosaic GPU attention", gpu.mosaic_supports, gpu.mosaic, unproven=True),
    Backend("Triton attention", gpu.triton_supports, gpu.triton, unproven=True),
    Backend("splash attention", splash.supports, _with_wide_values(splash.attend), unproven=True),
    Backend("blockwise attention", blockwise.supports, _with_wide_values(blockwise.attend)),
    PLAIN,
    Backend("CPU paged attention", cpu.supports_paged, cpu.attend_paged),
    Backend("Mosaic GPU paged attention", gpu.mosaic_supports_paged, gpu.mosaic, unproven=True),
    Backend("Triton paged attention", gpu.triton_supports_paged, gpu.triton, unproven=True),
    Backend("ragged paged attention", _tpu_supports, _tpu_attend, unproven=True),
    Backend("batched XLA paged attention", _batched_supports, partial(paged_reference.attend, batched=True)),
    Backend("XLA paged attention", paged_reference.supports, paged_reference.attend),
)


def choose_backend(spec: CallSpec) -> Backend:
    for backend in BACKENDS:
        if not backend.supports(spec):
            continue
        if backend.attend is cudnn.attend and compile_targets():
            return backend._replace(attend=stand_in.attend)
        if not backend.unproven or self_checks.passes(backend.name, backend.attend, spec):
            break
    if spec.platform != "cpu":
        notice_once(f"Using {backend.name}.")
    return backend
