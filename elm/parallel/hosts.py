"""Several processes that share one mesh and one file system. With one process, none of this does anything."""

import ipaddress
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from elm.config import DistributedConfig
from elm.console import console
from elm.errors import ConfigError
from elm.files import checksum
from elm.outputs import draft_of_folder, folder_output
from elm.process import launcher, owns_process

T = TypeVar("T")


def join_hosts(config: DistributedConfig | None) -> None:
    """Join the cluster, if there is one. This must come before the first use of a device."""
    if jax.distributed.is_initialized() or (config is None and launcher() is None):
        return
    config = config or DistributedConfig()
    explicit = config.process_id is not None
    address = config.coordinator_address or ""
    try:
        jax.distributed.initialize(
            config.coordinator_address,
            config.num_processes,
            config.process_id,
            cluster_detection_method="deactivate" if explicit else None,
            # JAX would listen on every interface.
            coordinator_bind_address=address if is_loopback(address.rpartition(":")[0]) else None,
            heartbeat_timeout_seconds=config.timeout_seconds,
            shutdown_timeout_seconds=config.timeout_seconds,
        )
    except ValueError as error:
        raise ConfigError(
            "needs coordinator_address, num_processes and process_id, as JAX found no Slurm, Open MPI, "
            f"Kubernetes or TPU job: {error}",
            "sharding.distributed",
        ) from error
    console.quiet = not is_primary()
    if owns_process() and jax.default_backend() == "cpu":
        _keep_stdout_for_python()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def _keep_stdout_for_python() -> None:
    """Gloo announces each connection on file descriptor 1, and has no setting against it."""
    if (stdout := sys.__stdout__) is not None and stdout is sys.stdout:
        stdout.flush()
        sys.stdout = os.fdopen(os.dup(1), "w", buffering=1, encoding=stdout.encoding, errors=stdout.errors)
        os.dup2(2, 1)


def is_primary() -> bool:
    """Return whether this is the process that logs and writes."""
    return jax.process_index() == 0


def wait_for_all() -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("elm")


def on_any_host(condition: bool) -> bool:
    """Return whether `condition` holds on any host. Every host must call this at the same point."""
    return condition if jax.process_count() == 1 else bool(multihost_utils.process_allgather(np.bool_(condition)).any())


def from_all_hosts(array: np.ndarray) -> np.ndarray:
    """Stack all hosts' arrays in order. Every host must call this at the same point, with the same shape."""
    if jax.process_count() == 1:
        return array[None]
    # Send bytes, since JAX would round 64-bit values.
    rows = multihost_utils.process_allgather(np.frombuffer(array.tobytes(), np.uint8))
    return np.array(rows).view(array.dtype).reshape(-1, *array.shape)


def from_primary(array: np.ndarray) -> np.ndarray:
    return from_all_hosts(array)[0]


def is_same_on_all_hosts(text: str) -> bool:
    digests = from_all_hosts(np.frombuffer(checksum(text).encode(), np.uint8))
    return bool((digests == digests[0]).all())


def least_of_hosts(size: int) -> int:
    """Return the smallest of all hosts' sizes. Every host must call this at the same point."""
    return int(from_all_hosts(np.array([size], np.int64)).min())


def to_host(array: jax.Array) -> np.ndarray:
    """Gather the whole array. Every host must call this at the same point."""
    return np.asarray(array if array.is_fully_addressable else multihost_utils.process_allgather(array, tiled=True))


def on_primary(action: Callable[[], object]) -> None:
    """Change the shared folder when no host is reading it, and before any reads it again."""
    wait_for_all()
    if is_primary():
        action()
    wait_for_all()


@contextmanager
def held_by_primary(manager: AbstractContextManager[T]) -> Iterator[T | None]:
    """Only the primary enters `manager`, and all hosts are within the block while it is entered."""
    wait_for_all()
    with manager if is_primary() else nullcontext() as value:
        wait_for_all()
        yield value
        wait_for_all()
    wait_for_all()


@contextmanager
def shared_draft(folder: Path, *, replace: bool = False) -> Iterator[Path]:
    """Enter `folder_output` on all hosts at once. Only the primary may write in the folder."""
    with held_by_primary(folder_output(folder, replace=replace)):
        yield draft_of_folder(folder)
