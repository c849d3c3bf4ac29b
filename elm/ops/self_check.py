"""A kernel's first run on real hardware, beside its reference."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

import jax
import numpy as np

from elm.console import notice_once
from elm.parallel.hardware import compile_targets


def self_check(
    name: str, kernel: Callable[..., Any], reference: Callable[..., Any], inputs: tuple[Any, ...], tolerance: float
) -> bool:
    """Whether `kernel` compiles and agrees with `reference` on `inputs`, which are NumPy arrays.

    `tolerance` is relative to the largest value. It may be called while tracing, and the caller caches its answer.
    For devices that are only planned for, it is enough that the kernel compiles.
    """

    def compare() -> None:
        results = (jax.tree.leaves(jax.jit(function)(*inputs)) for function in (kernel, reference))
        for pair in zip(*results, strict=True):
            actual, expected = (np.asarray(result, np.float32) for result in pair)
            error = np.abs(actual - expected).max() / np.abs(expected).max()
            if not error <= tolerance:
                raise ValueError(f"its result is off by {error:.1e}")

    def only_compile() -> None:
        mesh = jax.sharding.Mesh(compile_targets()[:1], ("device",))
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            jax.jit(kernel, in_shardings=jax.NamedSharding(mesh, jax.P())).lower(*inputs).compile()

    # A new thread is outside the caller's trace and mesh.
    with ThreadPoolExecutor(1) as thread:
        failure = thread.submit(copy_context().run, only_compile if compile_targets() else compare).exception()
    if failure is not None:
        cause = (str(failure).strip() or type(failure).__name__).splitlines()[0][:200].rstrip(".")
        notice_once(f"The {name} kernel failed its self-check, so XLA takes its place: {cause}.")
    return failure is None
