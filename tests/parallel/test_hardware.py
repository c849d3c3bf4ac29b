import math
from types import SimpleNamespace

import jax
import pytest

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
        ("TPU v5p", 459e12),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_peaks_are_those_of_the_data_sheets(kind, expected):
    assert hardware.peak_flops(SimpleNamespace(device_kind=kind)) == expected
