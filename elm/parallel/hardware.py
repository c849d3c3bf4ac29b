"""What the devices can do."""

import ctypes
import math
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import jax

from elm.errors import ConfigError
from elm.process import cgroups, environment_variable

# Dense bf16, or the T4's fp16, from the makers' data sheets. The first name that a device's kind contains counts.
_PEAK_TFLOPS = {
    **{"GB200": 2500, "B200": 2250, "H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989},
    **{"A100": 312, "L40S": 362, "L40": 181, "L4": 121, "RTX A6000": 155, "RTX 4090": 165, "RTX 3090": 71},
    **{"Tesla T4": 65, "TPU v4": 275, "TPU v5 lite": 197, "TPU v5": 459, "TPU v6 lite": 918},
}
# The second is the first's older name, and JAX refuses both together.
_SHARE_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
# The CUDA context, NCCL, cuDNN and CUDA graphs allocate outside JAX's pool, and need as much on a small card.
_OUTSIDE_POOL_BYTES = 2.5 * 2**30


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
    has_bf16: bool = True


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


@contextmanager
def _mosaic_target() -> Iterator[None]:
    """Tell Mosaic GPU which card to compile for, since it assumes that any absent card is a Hopper."""
    from unittest.mock import patch

    version = divmod(round(10 * compute_capability()), 10)
    with (
        patch("jax.experimental.mosaic.gpu.utils._infer_arch", lambda: version, create=True),
        patch("jax.experimental.mosaic.gpu.core._SMEM_SIZE_BOUND", shared_bytes(compute_capability()) + 1024),
    ):
        yield


def compile_targets() -> tuple[jax.Device, ...]:
    """Return the assumed devices, on which nothing can run."""
    return assumed.devices if (assumed := _assumed.get()) else ()


def compute_capability() -> float:
    """Return the target NVIDIA card's compute capability (8 is Ampere, 9 Hopper and 10 Blackwell), or else 0."""
    device = (compile_targets() or jax.local_devices())[0]
    # Not all names have "NVIDIA" in them, and AMD's cards give a word such as gfx942 here.
    capability = str(getattr(device, "compute_capability", ""))
    return float(capability) if re.fullmatch(r"\d+\.\d+", capability) else 0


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
    return assumed.has_bf16 if (assumed := _assumed.get()) else not 0 < compute_capability() < 8


def gpu_share(card_bytes: int) -> float:
    """Return the fraction of a card's memory that JAX may fill: the user's, or else from JAX's own 75% up to 92%."""
    for name in _SHARE_VARIABLES:
        if not (text := os.environ.get(name)):
            continue
        with suppress(ValueError):
            if 0 < (share := float(text)) < math.inf:
                return share
        raise ConfigError(f"{name} is {text!r}, but must be a positive number, such as 0.9.")
    return round(min(max(1 - _OUTSIDE_POOL_BYTES / card_bytes, 0.75), 0.92), 2)


def sizing_gpu_pool() -> AbstractContextManager[None]:
    """Give JAX `gpu_share` of each card. JAX reads the variable once, when its back ends start."""
    if any(map(os.environ.get, _SHARE_VARIABLES)) or not (sizes := _card_sizes()):
        return nullcontext()
    return environment_variable(_SHARE_VARIABLES[0], str(gpu_share(min(sizes))))


def _card_sizes() -> list[int]:
    """Ask the driver for the bytes of each visible card or MIG slice, if JAX is going to use them."""
    if jax.config.values["jax_platforms"] == "cpu" or find_spec("jax_plugins") is None:
        return []
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    sizes: list[int] = []
    device, size = ctypes.c_int(), ctypes.c_size_t()
    driver.cuInit(0)  # If this fails, so does the next call. Each returns 0 on success.
    while not (
        driver.cuDeviceGet(ctypes.byref(device), len(sizes)) or driver.cuDeviceTotalMem_v2(ctypes.byref(size), device)
    ):
        sizes.append(size.value)
    return sizes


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
