"""The compile cache, and XLA's compile options."""

import os
from functools import cache
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache
from jax._src.compilation_cache_interface import CacheInterface

from elm.console import notice_once
from elm.errors import CheckpointError
from elm.files import cache_directory, read_checked, write_checked
from elm.parallel.hardware import compile_targets
from elm.parallel.mesh import Layout

# These options go to the step's compile. In `XLA_FLAGS`, a name that this version lacks would end the process.
_ALWAYS: dict[str, Any] = {
    # cuBLAS multiplies a training step's large matrices as fast as Triton, and needs no compiling.
    "xla_gpu_enable_triton_gemm": False,
    # This pass overcounts a scan's memory, and then repeats products for nothing.
    "xla_disable_hlo_passes": "rematerialization",
}
# A program that will never run needs no tuned machine code. Its buffers and exchanges stay the same.
_QUICK: dict[str, Any] = {"xla_backend_optimization_level": 0, "xla_gpu_disable_gpuasm_optimizations": True}
_PIPELINED = ("all_gather", "reduce_scatter", "all_reduce")
_OVERLAP: dict[str, Any] = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    # A layer's weights are gathered while the layer before computes. The names changed after jax 0.10.
    **{f"xla_gpu_enable_pipelined_{name}": True for name in _PIPELINED},
    **{f"xla_gpu_pipeline_{name}": "COLLECTIVE_PIPELINING_MODE_ON" for name in _PIPELINED},
    "xla_gpu_enable_while_loop_double_buffering": True,
    "xla_gpu_enable_all_gather_combine_by_dim": False,
    "xla_gpu_enable_reduce_scatter_combine_by_dim": False,
}


class CheckedStore(CacheInterface):
    """An entry is a checksum and a program. A bad one is a miss, which JAX then compiles and stores again."""

    def __init__(self, folder: Path) -> None:
        self._path = folder

    def get(self, key: str) -> bytes | None:
        # A program for cards that are only planned for cannot be loaded.
        return None if compile_targets() else read_checked(self._path / key)

    def put(self, key: str, value: bytes) -> None:
        if compile_targets():
            return
        try:
            write_checked(self._path / key, value)
        except CheckpointError as error:
            cause = getattr(error.__cause__, "strerror", None)
            notice_once(f"New compiled programs are not kept, since {self._path} cannot be written: {cause}.")


@cache
def enable_compile_cache() -> None:
    """Use elm's store, unless the user has turned JAX's cache off or given it a folder.

    The settings stay, because a model or an engine compiles long after it was built.
    """
    settings = jax.config.values
    if not settings["jax_enable_compilation_cache"] or settings["jax_compilation_cache_dir"] is not None:
        return
    folder = cache_directory("xla")
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    if not os.access(folder, os.W_OK):
        # On a GPU, XLA would write its autotuning results there itself.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    # JAX has no public way to choose the store.
    compilation_cache._cache = CheckedStore(folder)


def training_options(layout: Layout) -> dict[str, Any]:
    """Return XLA's options for the training step, without those that the user has set in `XLA_FLAGS`."""
    if layout.mesh.devices.flat[0].platform != "gpu":
        return {}
    options = _ALWAYS | (_OVERLAP if layout.mesh.size > 1 else {})
    options |= _QUICK if layout.only_compiles else {}
    return _usable(options)


def generation_options(layout: Layout, tokens: int, can_tune: bool) -> dict[str, Any]:
    """Return XLA's options for the engine's step. `can_tune` is whether a GPU has room to time Triton's products."""
    if layout.mesh.devices.flat[0].platform == "gpu":
        # To merge the products of keys and values, XLA would copy their weights out of the stack in every layer.
        unmerged = {"xla_gpu_dot_merger_threshold_mb": 0}
        return _usable(unmerged | ({} if can_tune else {"xla_gpu_enable_triton_gemm": False}))
    # YNNPACK takes only large reductions and sums them in another order. A token's norms would then depend on the draft
    # tokens beside it, and rounded activations amplify that. A larger step keeps the library, which is faster there.
    only_dots = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
    return _usable(only_dots) if layout.platform == "cpu" and tokens <= 16 else {}


def _usable(options: dict[str, Any]) -> dict[str, Any]:
    given = {flag.lstrip("-").partition("=")[0] for flag in os.environ.get("XLA_FLAGS", "").split()}
    return {name: value for name, value in options.items() if name not in given and _is_known(name, value)}


@cache
def _is_known(name: str, value: object) -> bool:
    try:
        jax.jit(lambda: 0, compiler_options={name: value}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True
