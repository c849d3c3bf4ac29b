"""What the devices can do."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import NamedTuple

import jax

from elm.errors import ConfigError


@cache
def cpu_features() -> frozenset[str]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return frozenset(next((line for line in lines if line.startswith(("flags", "Features"))), "").split())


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
        if not (size := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")):
            raise ConfigError("JAX does not tell how much memory the devices have. Unset XLA_PYTHON_CLIENT_ALLOCATOR.")
        return size
    host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    container = Path("/sys/fs/cgroup/memory.max")
    if container.exists() and (limit := container.read_text().strip()).isdigit():
        host = min(host, int(limit))
    return host // jax.local_device_count()
