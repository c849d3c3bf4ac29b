"""What the devices can do, and the process-wide settings that get the most from them."""

import ctypes
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from elm.files import cache_directory

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


@cache
def cpu_features() -> frozenset[str]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return frozenset(next((line for line in lines if line.startswith(("flags", "Features"))), "").split())


def cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Hardware(NamedTuple):
    platform: str
    memory: int


_assumed: ContextVar[Hardware | None] = ContextVar("assumed_hardware", default=None)


@contextmanager
def assuming(hardware: Hardware | None) -> Iterator[None]:
    """Let simulated devices stand for accelerators that are not here, to plan for them. Nothing can run meanwhile."""
    token = _assumed.set(hardware)
    try:
        yield
    finally:
        _assumed.reset(token)


def platform_of(device: jax.Device) -> str:
    return (_assumed.get() or device).platform


def has_bf16_units(device: jax.Device) -> bool:
    if platform_of(device) == "cpu":
        return "avx512_bf16" in cpu_features()
    return device.platform == "tpu" or float(getattr(device, "compute_capability", 8)) >= 8


def device_memory(device: jax.Device) -> int:
    """Bytes that one device may fill. Simulated devices share the host's."""
    if (assumed := _assumed.get()) is not None:
        return assumed.memory
    if device.platform != "cpu":
        return jax.local_devices()[0].memory_stats()["bytes_limit"]
    host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    container = Path("/sys/fs/cgroup/memory.max")
    if container.exists() and (limit := container.read_text().strip()).isdigit():
        host = min(host, int(limit))
    return host // jax.local_device_count()


@cache
def prepare_process() -> None:
    """Keep compiled programs between runs. Call it before the first use of a device."""
    if platform.libc_ver()[0] == "glibc":
        # Only the main arena can keep the large blocks of `keeping_freed_memory`, and threads choose theirs early.
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_directory("xla")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


@contextmanager
def keeping_freed_memory() -> Iterator[Callable[[], object]]:
    """Yield a function that gives the kept memory back.

    XLA's CPU back end allocates each call's scratch space anew. Kept, it is not faulted in again page by page.
    """
    if platform.libc_ver()[0] != "glibc" or jax.default_backend() != "cpu":
        yield lambda: None
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    # None of this memory is touched. Small blocks will fill the hole before the fence and not split the scratch space,
    # which comes to lie after it, on the huge pages that NumPy asked for.
    hole, fence, scratch = (np.empty(device_memory(jax.local_devices()[0]) // part, np.uint8) for part in (128, 128, 2))
    del hole, scratch
    try:
        yield lambda: libc.malloc_trim(0)
    finally:
        del fence
        libc.mallopt(_M_MMAP_MAX, 2**16)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**26)
        libc.malloc_trim(0)
