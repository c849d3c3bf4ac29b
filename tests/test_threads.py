import math
import os

import pytest

from elm import process as threads
from elm.errors import ElmError


@pytest.mark.parametrize(
    ("listing", "files", "expected"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/jobs/7", {"jobs/7/cpu.max": "max 100000", "jobs/cpu.max": "150000 100000"}, 1.5),
        ("3:cpu,cpuacct:/docker/abc", {"cpu,cpuacct/cpu.cfs_quota_us": 300, "cpu,cpuacct/cpu.cfs_period_us": 100}, 3),
        ("3:cpu:/\n2:cpuset:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, math.inf),
    ],
)
def test_the_quota_is_the_least_of_the_cgroups(tmp_path, listing, files, expected):
    for name, text in ({"proc/self/cgroup": listing} | {f"sys/fs/cgroup/{k}": v for k, v in files.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert threads.cpu_quota(tmp_path) == expected


def test_a_quota_or_the_setting_limits_the_threads(monkeypatch):
    monkeypatch.setattr(threads, "_allowed_cores", lambda: 96)
    monkeypatch.setattr(threads, "cpu_quota", lambda: 2.5)
    with threads.sizing_xla_threads():
        assert (threads.cpu_count(), os.environ["PJRT_NPROC"]) == (2, "2")
    assert "PJRT_NPROC" not in os.environ
    monkeypatch.setenv("ELM_THREADS", "7")
    assert threads.cpu_count() == 7
    monkeypatch.setenv("ELM_THREADS", "0")
    with pytest.raises(ElmError, match="ELM_THREADS is '0'"):
        threads.cpu_count()
