"""Hardware to plan for, by name."""

import mmap
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path
from typing import NamedTuple

import jax
from jax.experimental import topologies

from elm.console import notice
from elm.errors import ConfigError
from elm.parallel.hardware import Hardware, assuming, gpu_share

MOST_DEVICES = 4096
_GIB = 2**30
_CARDS_PER_HOST = 8
_CHIPS = {"v5e": 16 * _GIB, "v5p": 95 * _GIB, "v6e": 32 * _GIB}


class Card(NamedTuple):
    target: str
    """The name of XLA's description of it, or of a card near it."""
    memory: int
    """The bytes that CUDA finds on it."""
    changes: tuple[tuple[str, str], ...] = ()
    """Replacements in that description."""
    has_bf16: bool = True


# Pallas knows cards that are not here by name, and the A10 has the A6000's chip.
_AS_A10 = (("NVIDIA RTX A6000", "NVIDIA A10 or RTX A6000"),)
# A T4 has compute capability 7.5, 40 multiprocessors, and 64 kB of shared memory in each.
_AS_T4 = (("V100-SXM2-16GB", "T4"), ("major: 7", "major: 7 minor: 5"), ("count: 80", "count: 40"), ("98304", "65536"))
_CARDS = {
    "h100": Card("NVIDIA H100 80GB HBM3", 79 * _GIB),
    "h200": Card("NVIDIA H200 141GB HBM3e", 141 * _GIB),
    "b200": Card("NVIDIA B200", 178 * _GIB),
    "a100": Card("NVIDIA A100-SXM4-80GB", 79 * _GIB),
    "a100-40gb": Card("NVIDIA A100-SXM4-40GB", 39 * _GIB),
    **dict.fromkeys(("24gb", "rtx3090", "rtx4090"), Card("NVIDIA RTX A6000", 24 * _GIB, _AS_A10)),
    "t4": Card("Tesla V100-SXM2-16GB", int(14.5 * _GIB), _AS_T4, has_bf16=False),
}


@contextmanager
def simulating(devices: str | None, *, compiled: bool = True) -> Iterator[None]:
    """Stand in for `devices`, such as `8xH100`. Enter it before the first use of a device.

    With the `cuda` extra, programs can be `compiled` for cards, though not run.
    """
    if devices is None:
        yield
        return
    count, name = _parse(devices)
    if (jax.config.values["jax_platforms"], jax.config.values["jax_num_cpu_devices"]) != ("cpu", count):
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", count)
    hardware = Hardware("tpu", _CHIPS[name]) if name in _CHIPS else None
    if name in _CARDS:
        hardware = gpus(name, count if compiled else 0)
        if compiled and not hardware.devices:
            notice("This is an estimate. Compiling for these cards needs Python 3.12, jax 0.12 and elm's cuda extra.")
    with assuming(hardware):
        yield


def gpus(name: str, count: int) -> Hardware:
    """Describe a kind of GPU, with `count` devices to compile for if the `cuda` extra is installed."""
    card = _CARDS[name]
    memory = int(card.memory * gpu_share(card.memory))
    if not count or (description := _description(card.target)) is None:
        return Hardware("gpu", memory, has_bf16=card.has_bf16)
    # XLA schedules a program to fit 80% of this.
    description = re.sub(r"device_memory_size: \d+", f"device_memory_size: {int(memory / 0.8)}", description)
    for old, new in card.changes:
        description = description.replace(old, new)
    topology = f"1x{-(-count // _CARDS_PER_HOST)}x{min(count, _CARDS_PER_HOST)}"
    found = topologies.get_topology_desc("", "cuda", target_config=description, topology=topology)
    return Hardware("gpu", memory, tuple(found.devices[:count]), card.has_bf16)


def _description(target: str) -> str | None:
    """Find XLA's description of a card, which the plugin holds as text from jax 0.12 on, but has no API for."""
    try:
        path = distribution("jax-cuda13-pjrt").locate_file("jax_plugins/xla_cuda13/xla_cuda_plugin.so")
    except PackageNotFoundError:
        return None
    with Path(str(path)).open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as plugin:
        offset = plugin.find(f'device_description_str: "{target}"'.encode())
        return plugin[plugin.rfind(b"\0", 0, offset) + 1 : plugin.find(b"\0", offset)].decode() if offset >= 0 else None


def _parse(devices: str) -> tuple[int, str]:
    match = re.fullmatch(r"(?:(\d{1,9})\s*x\s*)?(?:tpu[-_ ]?)?(.+)", devices.strip().lower())
    if match is None or match[2] not in (*_CARDS, *_CHIPS, "cpu") or not 1 <= int(match[1] or 1) <= MOST_DEVICES:
        kinds = ", ".join([*map(str.upper, _CARDS), *_CHIPS, "cpu"])
        raise ConfigError(
            f"--devices {devices} is not a count up to {MOST_DEVICES} and a kind, as in 8xH100. Kinds: {kinds}."
        )
    return int(match[1] or 1), match[2]
