"""XLA's settings for training on GPUs, as NVIDIA's JAX Toolbox and MaxText give them.

They go to the step's compile and not into `XLA_FLAGS`, where a name that this version lacks would end the process.
"""

import os
from functools import cache
from typing import Any

import jax

from elm.parallel.layout import Layout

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


def training_options(layout: Layout) -> dict[str, Any]:
    """Without those that the user has set in `XLA_FLAGS`."""
    if layout.mesh.devices.flat[0].platform != "gpu":
        return {}
    options = _ALWAYS | (_OVERLAP if layout.mesh.size > 1 else {})
    options |= _QUICK if layout.only_compiles else {}
    given = {flag.lstrip("-").partition("=")[0] for flag in os.environ.get("XLA_FLAGS", "").split()}
    return {name: value for name, value in options.items() if name not in given and _is_known(name, value)}


@cache
def _is_known(name: str, value: Any) -> bool:
    try:
        jax.jit(lambda: 0, compiler_options={name: value}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True
