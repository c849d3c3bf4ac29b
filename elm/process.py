"""Process-wide state: whether elm owns the process, and how many threads it should use."""

import atexit
import gc
import logging
import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from pathlib import Path

from elm.errors import ElmError

_owned = False


def own_process() -> None:
    """Allow the tuning that cannot be undone. Only a program that exists to run elm calls this, before it uses JAX."""
    global _owned
    _owned = True
    # Imports and tracing make millions of objects that stay, and the collector would go over them again and again.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def owns_process() -> bool:
    return _owned


def launcher() -> str | None:
    """Return JAX's name for what started this process as one of several. A job of one task needs no launcher."""
    if "SLURM_STEP_NODELIST" in os.environ and int(os.environ.get("SLURM_NTASKS", 1)) > 1:
        return "slurm"
    if int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1)) > 1:
        return "ompi"
    if "," in _tpu_workers() or int(os.environ.get("MEGASCALE_NUM_SLICES", 1)) > 1:
        return "tpu"
    return None


def _tpu_workers() -> str:
    """Return the addresses of a TPU slice's processes, from the first place in which JAX finds them."""
    if (path := Path(os.environ.get("TPU_PROCESS_ADDRESSES_PATH", ""))).is_file():
        return path.read_text()
    return os.environ.get("TPU_PROCESS_ADDRESSES", os.environ.get("TPU_WORKER_HOSTNAMES", ""))


@contextmanager
def environment_variable(name: str, value: str) -> Iterator[None]:
    previous = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if previous is None:
            del os.environ[name]
        else:
            os.environ[name] = previous


@contextmanager
def without_basic_config() -> Iterator[None]:
    """Keep other libraries from configuring the root logger, after which the user's `basicConfig` would do nothing."""
    if logging.root.handlers:
        yield
        return
    # Any handler turns `basicConfig` off. This one prints what logging prints when it has none.
    placeholder = logging.lastResort or logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        yield
    finally:
        logging.root.removeHandler(placeholder)


def cpu_count() -> int:
    """Return `ELM_THREADS`, or else the cores that the process may use within its container's quota."""
    if not (wanted := os.environ.get("ELM_THREADS", "").strip()):
        return int(max(1, min(_allowed_cores(), cpu_quota())))
    if not (wanted.isdecimal() and 1 <= int(wanted) <= 1024):
        raise ElmError(f"ELM_THREADS is {wanted!r}, but must be a whole number from 1 to 1024.")
    return int(wanted)


def sizing_xla_threads() -> AbstractContextManager[None]:
    """Limit XLA's thread pools. XLA sizes them when its back end starts, and ignores CPU quotas."""
    if cpu_count() == _allowed_cores() or os.environ.keys() & {"PJRT_NPROC", "NPROC"}:
        return nullcontext()
    return environment_variable("PJRT_NPROC", str(cpu_count()))


@cache
def cpu_quota(root: Path = Path("/")) -> float:
    """Return the CPU quota in cores of the process's cgroup and its ancestors, as `docker --cpus` sets it."""
    quotas = [math.inf]
    for folder in cgroups("cpu", root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # Version 2, and version 1.
            if (folder / names[0]).exists():
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                quotas.append(int(quota) / int(period) if quota.isdigit() else math.inf)
    return min(quotas)


def cgroups(controller: str, root: Path) -> Iterator[Path]:
    """Yield the folders of the process's cgroup and its ancestors, in cgroup v2 and v1."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            path = Path(name.lstrip("/"))
            # A container may see only its own group, at the top of the mount.
            yield from (root / "sys/fs/cgroup" / controllers / group for group in (path, *path.parents))


def _allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
