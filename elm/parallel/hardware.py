"""What the devices can do."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import NamedTuple

import jax

from elm.errors import ConfigError
from elm.process import cgroups

# Dense bf16, from the makers' data sheets. The first name that a device's kind contains counts.
_PEAK_TFLOPS = {
    **{"GB200": 2500, "B200": 2250, "H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989},
    **{"A100": 312, "L40S": 362, "L40": 181, "L4": 121, "RTX A6000": 155, "RTX 4090": 165, "RTX 3090": 71},
    **{"TPU v4": 275, "TPU v5 lite": 197, "TPU v5": 459, "TPU v6 lite": 918},
}


@cache
def cpu_features() -> frozenset[str]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return frozenset(next((line for line in lines if line.startswith(("flags", "Features"))), "").split())


class Hardware(NamedTuple):
    platform: str
    memory: int
    devices: tuple[jax.Device, ...] = ()
    """The devices to compile for. Without them, CPU devices stand in."""


_assumed: ContextVar[Hardware | None] = ContextVar("assumed_hardware", default=None)


@contextmanager
def assuming(hardware: Hardware | None) -> Iterator[None]:
    """Let simulated devices stand for accelerators that are not here, to plan for them. Nothing can run meanwhile."""
    token = _assumed.set(hardware)
    try:
        with _mosaic_target() if compile_targets() else nullcontext():
            yield
    finally:
        _assumed.reset(token)


def _mosaic_target() -> AbstractContextManager[object]:
    """Tell Mosaic GPU which card to compile for, since it assumes that any absent card is a Hopper."""
    from unittest.mock import patch

    version = divmod(round(10 * compute_capability()), 10)
    return patch("jax.experimental.mosaic.gpu.utils._infer_arch", lambda: version, create=True)


def compile_targets() -> tuple[jax.Device, ...]:
    """Return the assumed devices, on which nothing can run."""
    return assumed.devices if (assumed := _assumed.get()) else ()


def compute_capability() -> float:
    """Return the target NVIDIA card's compute capability (8 is Ampere, 9 Hopper and 10 Blackwell), or else 0."""
    device = (compile_targets() or jax.local_devices())[0]
    return float(device.compute_capability) if "NVIDIA" in device.device_kind else 0


def shared_bytes(capability: float) -> int:
    """Return the shared memory that a program may fill with tiles, by NVIDIA's table of compute capabilities."""
    return 1024 * (226 if 9 <= capability < 12 else 162 if capability == 8 else 98)


def peak_flops(device: jax.Device) -> float | None:
    # No digit may follow the name: an RTX A1000 is not an A100.
    peaks = (peak for name, peak in _PEAK_TFLOPS.items() if re.search(rf"{name}(?!\d)", device.device_kind))
    return next((1e12 * peak for peak in peaks), None)


def platform_of(device: jax.Device) -> str:
    return (_assumed.get() or device).platform


def has_bf16_units(device: jax.Device) -> bool:
    if platform_of(device) == "cpu":
        return "avx512_bf16" in cpu_features()
    return device.platform == "tpu" or float(getattr(device, "compute_capability", 8)) >= 8


def device_memory(device: jax.Device) -> int:
    """Return the bytes that one device may fill. Simulated devices share the host's memory."""
    if (assumed := _assumed.get()) is not None:
        return assumed.memory
    if device.platform != "cpu":
        if not (size := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")):
            raise ConfigError("JAX does not tell how much memory the devices have. Unset XLA_PYTHON_CLIENT_ALLOCATOR.")
        return size
    host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return int(min(host, memory_limit())) // jax.local_device_count()


def memory_limit(root: Path = Path("/")) -> float:
    """Return the bytes that the process's cgroups allow, as set by `docker --memory`, Slurm or systemd."""
    files = (folder / name for folder in cgroups("memory", root) for name in ("memory.max", "memory.limit_in_bytes"))
    limits = (file.read_text().strip() for file in files if file.exists())
    return min((int(limit) for limit in limits if limit.isdigit()), default=math.inf)
