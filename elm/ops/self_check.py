"""Compare a kernel with its reference before its first use on real hardware."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from elm.console import notice_once
from elm.parallel.hardware import compile_targets, compute_capability
from elm.quant.format import E8M0
from elm.quant.packed import Packed

failed: set[str] = set()
"""The names of the kernels that have failed in this process."""


def has_mosaic_gpu() -> bool:
    """Whether elm's own GPU kernels can run. They need Ampere or later, and jax 0.11."""
    if compute_capability() < 8:
        return False
    if jax.__version_info__ < (0, 11):
        notice_once("elm's GPU kernels need jax 0.11, and so Python 3.12. Slower forms take their place.")
        return False
    return True


def self_check(
    name: str, kernel: Callable[..., Any], reference: Callable[..., Any], inputs: tuple[Any, ...], tolerance: float
) -> bool:
    """Return whether `kernel` compiles and agrees with `reference` on `inputs`, which are NumPy arrays.

    `tolerance` is relative to the largest value. It may be called while tracing, and the caller caches its answer. For
    devices that are only planned for, it is enough that the kernel compiles.
    """

    def compare() -> None:
        results = (jax.tree.leaves(jax.jit(function)(*inputs)) for function in (kernel, reference))
        for pair in zip(*results, strict=True):
            actual, expected = (np.asarray(result, np.float32) for result in pair)
            error = np.abs(actual - expected).max() / (np.abs(expected).max() or 1)
            if not error <= tolerance:
                raise ValueError(f"its result is off by {error:.1e}")

    return compiles(name, kernel, inputs) if compile_targets() else _succeeds(name, compare)


def compiles(name: str, kernel: Callable[..., Any], inputs: tuple[Any, ...]) -> bool:
    """Return whether `kernel` compiles. `inputs` may be only shapes, so this takes no memory."""

    def compile_only() -> None:
        mesh = jax.sharding.Mesh((compile_targets() or jax.local_devices())[:1], ("device",))
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            jax.jit(kernel, in_shardings=jax.NamedSharding(mesh, jax.P())).lower(*inputs).compile()

    return _succeeds(name, compile_only)


def noise(seed: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Make large inputs on the device without scratch space: normal floats, or integers of any width."""
    mixed = jax.lax.iota(jnp.uint32, math.prod(shape)).reshape(shape) + seed * jnp.uint32(0x9E3779B9)
    # MurmurHash3's finalizer.
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        mixed = (mixed ^ (mixed >> shift)) * jnp.uint32(factor)
    if jnp.issubdtype(dtype, jnp.integer):
        return mixed.astype(dtype)
    return (math.sqrt(2) * jax.lax.erf_inv(((mixed >> 16) + 0.5) / 2**15 - 1)).astype(dtype)


def noisy_weight(seed: Array, like: Any) -> Any:
    """Make a weight with the shapes of `like`, which may be packed."""
    if not isinstance(like, Packed):
        return noise(seed, like.shape, like.dtype)
    codes, scales = noise(seed, like.codes.shape, jnp.uint8), noise(seed + 1, like.scales.shape, like.scales.dtype)
    scales = 124 + (scales & 3) if like.scheme.scale_dtype == E8M0 else scales
    zeros = None if like.zeros is None else (noise(seed + 2, scales.shape, jnp.int8) & 3).astype(like.zeros.dtype)
    # E4M3 has no number at the codes 127 and 255.
    return replace(like, codes=jnp.where(codes & 127 == 127, 0, codes), scales=scales, zeros=zeros)


def free_bytes() -> int:
    """Return the free memory of this process's first device, or 0 if JAX does not report it."""
    memory = jax.local_devices()[0].memory_stats() or {}
    return max(memory.get("bytes_limit", 0) - memory.get("bytes_in_use", 0), 0)


def _succeeds(name: str, check: Callable[[], None]) -> bool:
    # A new thread is outside the caller's trace and mesh.
    with ThreadPoolExecutor(1) as thread:
        failure = thread.submit(copy_context().run, check).exception()
    if failure is not None:
        failed.add(name)
        cause = (str(failure).strip() or type(failure).__name__).splitlines()[0][:200].rstrip(".")
        notice_once(f"The {name} kernel failed its self-check, so a slower form takes its place: {cause}.")
    return failure is None
