"""Every form of attention, best first, and the one place that chooses among them."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from jax import Array

from elm.console import notice_once
from elm.ops.attention import blockwise, cpu, cudnn, paged_reference, reference, self_checks, splash, stand_in
from elm.ops.attention.spec import CallSpec
from elm.parallel.hardware import compile_targets


class Backend(NamedTuple):
    name: str
    supports: Callable[[CallSpec], bool]
    attend: Callable[..., Any]
    """(spec, q, k, v, mask) -> Attended, or over pages (spec, q, new rows, cache, layer, bias) -> (Attended, cache)."""
    self_check: Callable[[str, Callable[..., Any], CallSpec], bool] | None = None
    """For a kernel that has not been run on its hardware. It is used only if it agrees with XLA there."""
    accepts: Callable[[Array], Array] | None = None
    """Whether it can take a batch with these segment ids, if it cannot take all."""


def _imported_on_use(module: str) -> Callable[..., Any]:
    """Pallas is slow to import, and a JAX without this back end then fails the self-check and not the run."""
    return lambda *arguments: importlib.import_module(f"elm.ops.attention.{module}").attend(*arguments)


def _triton_supports(spec: CallSpec) -> bool:
    # A latent is too wide for one program's registers.
    return spec.platform == "gpu" and spec.paged and not (spec.latent or spec.scoring.chunked)


def _tpu_supports(spec: CallSpec) -> bool:
    plain = spec.scoring.causal and not (
        spec.int8 or spec.latent or spec.biased or spec.needs_lse or spec.scoring.chunked
    )
    return spec.platform == "tpu" and spec.paged and plain


_check_one_segment = partial(self_checks.over_rows, segments=(0, 240, 0, 16))
_check_packed = partial(self_checks.over_rows, segments=(9, 141, 90, 16))

BACKENDS = (
    Backend("CPU attention", cpu.supports, cpu.attend),
    Backend("cuDNN attention", cudnn.supports, cudnn.plain, _check_one_segment, cudnn.is_plain),
    Backend("packed cuDNN attention", cudnn.supports, cudnn.packed, _check_packed, cudnn.fits_packed),
    Backend("splash attention", splash.supports, splash.attend, _check_packed),
    Backend("blockwise attention", blockwise.supports, blockwise.attend),
    Backend("plain attention", reference.supports, reference.attend),
    Backend("CPU paged attention", cpu.supports_paged, cpu.attend_paged),
    Backend("Triton paged attention", _triton_supports, _imported_on_use("paged_triton"), self_checks.over_pages),
    Backend("ragged paged attention", _tpu_supports, _imported_on_use("paged_tpu"), self_checks.over_pages),
    Backend("XLA paged attention", paged_reference.supports, paged_reference.attend),
)


def choose_backends(spec: CallSpec) -> list[Backend]:
    """The best that takes every batch, after any better ones that take only some."""
    chosen = []
    for backend in BACKENDS:
        if not backend.supports(spec):
            continue
        if backend.supports is cudnn.supports and compile_targets():
            return [Backend(backend.name, backend.supports, stand_in.attend)]
        if backend.self_check is not None and not backend.self_check(backend.name, backend.attend, spec):
            continue
        chosen.append(backend)
        if backend.accepts is None:
            break
    if spec.platform != "cpu":
        notice_once(f"Using {chosen[0].name}.")
    return chosen
