import math
import os
from types import SimpleNamespace

import jax
import pytest
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

from elm.builders.mesh import start_backend
from elm.config import ShardingConfig
from elm.parallel import hardware


@pytest.mark.parametrize(
    ("listing", "files", "expected"),
    [
        ("0::/", {"memory.max": "max"}, math.inf),
        ("0::/", {"memory.max": 4000}, 4000),
        ("0::/job_7/step_0", {"job_7/step_0/memory.max": "max", "job_7/memory.max": 3000}, 3000),
        ("4:memory:/docker/abc\n3:cpu:/", {"memory/memory.limit_in_bytes": 2000}, 2000),
    ],
)
def test_the_memory_limit_is_the_least_of_the_cgroups(tmp_path, listing, files, expected):
    for name, text in ({"proc/self/cgroup": listing} | {f"sys/fs/cgroup/{k}": v for k, v in files.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert hardware.memory_limit(tmp_path) == expected


def test_simulated_devices_share_the_limit(monkeypatch):
    monkeypatch.setattr(hardware, "memory_limit", lambda: 8000)
    assert hardware.device_memory(jax.devices()[0]) == 1000


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("NVIDIA A100-SXM4-80GB", 312e12),
        ("NVIDIA GH200 480GB", 989e12),
        ("NVIDIA L4", 121e12),
        ("Tesla T4", 65e12),
        ("NVIDIA T400", None),
        ("TPU v5p", 459e12),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_peaks_are_those_of_the_data_sheets(kind, expected):
    assert hardware.peak_flops(SimpleNamespace(device_kind=kind)) == expected


@pytest.mark.parametrize(
    ("kind", "reported", "capability", "has_bf16"),
    [("Tesla T4", "7.5", 7.5, False), ("NVIDIA B200", "10.0", 10, True), ("AMD Instinct MI300X", "gfx942", 0, True)],
)
def test_a_card_is_known_by_its_compute_capability(monkeypatch, kind, reported, capability, has_bf16):
    device = SimpleNamespace(platform="gpu", device_kind=kind, compute_capability=reported)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    assert (hardware.compute_capability(), hardware.has_bf16_units(device)) == (capability, has_bf16)


class Driver:
    """The calls of libcuda that give the cards' sizes. They write to their first argument, and return an error code."""

    def __init__(self, gibibytes):
        self.gibibytes = gibibytes

    def cuInit(self, flags):
        return 0

    def cuDeviceGet(self, device, ordinal):
        device._obj.value = ordinal
        return 0 if ordinal < len(self.gibibytes) else 101

    def cuDeviceTotalMem_v2(self, size, device):
        size._obj.value = self.gibibytes[device.value] * 2**30
        return 0


@pytest.mark.parametrize(
    ("gibibytes", "variables", "expected"),
    [
        ([80, 80], {}, 0.92),
        ([80, 16], {}, 0.84),
        ([6], {}, 0.75),
        ([], {}, None),
        ([80], {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.4"}, 0.4),
        ([80], {"XLA_CLIENT_MEM_FRACTION": "0.4"}, 0.4),
    ],
)
def test_jax_starts_with_most_of_a_card_and_the_environment_is_restored(monkeypatch, gibibytes, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    options, before = {}, dict(os.environ)
    with monkeypatch.context() as patch:
        patch.setattr(hardware, "jax", SimpleNamespace(config=SimpleNamespace(values={"jax_platforms": None})))
        patch.setattr(hardware, "find_spec", lambda name: name)
        patch.setattr(hardware.ctypes, "CDLL", lambda name: Driver(gibibytes))
        patch.setattr(jax, "devices", lambda: options.update(generate_pjrt_gpu_plugin_options()))
        start_backend(ShardingConfig())
    assert options.get("memory_fraction") == expected
    assert os.environ == before
