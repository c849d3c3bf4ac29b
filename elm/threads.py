"""How many threads the process should keep busy."""

import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path

from elm.errors import ElmError
from elm.process import environment_variable


def cpu_count() -> int:
    """`ELM_THREADS`, or else the cores that the process may use, within its container's quota."""
    if not (wanted := os.environ.get("ELM_THREADS", "").strip()):
        return int(max(1, min(_allowed_cores(), cpu_quota())))
    if not (wanted.isdecimal() and 1 <= int(wanted) <= 1024):
        raise ElmError(f"ELM_THREADS is {wanted!r}, and must be a whole number from 1 to 1024.")
    return int(wanted)


def sizing_xla_threads() -> AbstractContextManager[None]:
    """XLA sizes its own pools as the back end starts, and knows of no quota."""
    if cpu_count() == _allowed_cores() or os.environ.keys() & {"PJRT_NPROC", "NPROC"}:
        return nullcontext()
    return environment_variable("PJRT_NPROC", str(cpu_count()))


@cache
def cpu_quota(root: Path = Path("/")) -> float:
    """Cores' worth of time that the process's cgroup and those above it allow, as `docker --cpus` sets it."""
    quotas = [math.inf]
    for folder in cgroups("cpu", root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # Version 2, and version 1.
            if (folder / names[0]).exists():
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                quotas.append(int(quota) / int(period) if quota.isdigit() else math.inf)
    return min(quotas)


def cgroups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of the process's cgroup and those above it, in version 2 and version 1."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(name.lstrip("/"))
            # A container may see only its own group, at the top of the mount.
            yield from (root / "sys/fs/cgroup" / controllers / group for group in (own, *own.parents))


def _allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
