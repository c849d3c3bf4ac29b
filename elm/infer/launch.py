"""Running an engine on several hosts."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

import jax

from elm.config import DistributedConfig, ShardingConfig
from elm.console import console, notice
from elm.errors import ElmError
from elm.infer.multihost import Leader, follow
from elm.parallel.hosts import is_primary
from elm.parallel.link import Link, connect_hosts

Build = Callable[[], Any]
# How long process 0 has to answer its clients after a host is lost.
GRACE_SECONDS = 5
# JAX may end the process, without a word to clients, once half of the timeout has passed in silence.
_SILENT_SHARE = 0.4


def run_on_hosts(
    config: ShardingConfig, build: Build, work: Callable[[Build], None], stop: threading.Event | None = None
) -> None:
    """Run `work` on process 0. It gets a function that builds the engine on all hosts, and the others follow.

    `stop` is set when the work should wind down: a follower got a signal, or a host is lost.
    """
    if jax.process_count() == 1:
        return work(build)
    # JAX takes SIGTERM for a notice of preemption, and would carry on.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    timeout = (config.distributed or DistributedConfig()).timeout_seconds
    open_link = partial(Link, connect_hosts(timeout), _SILENT_SHARE * timeout)
    if is_primary():
        return _lead(open_link, build, work, stop or threading.Event())
    on_interrupt = signal.getsignal(signal.SIGINT)
    try:
        _follow(open_link, build, drains=stop is not None)
    finally:
        if stop is None:  # A pipeline goes on to its next stage.
            signal.signal(signal.SIGINT, on_interrupt)


def _lead(open_link: Callable[..., Link], build: Build, work: Callable[[Build], None], stop: threading.Event) -> None:
    def wind_down(cause: str) -> None:
        _report(cause)
        stop.set()
        deadline = threading.Timer(GRACE_SECONDS, os._exit, [1])
        deadline.daemon = True
        deadline.start()

    link, failure = open_link(wind_down, stop.set), ""
    link.start()
    leader = Leader(link)
    try:
        work(partial(leader.build, build))
    except BaseException as error:
        failure = str(error) or type(error).__name__
        raise
    finally:
        if link.is_failing:
            link.lost.wait()
            _exit_now()
        link.end(failure)
        leader.close()


def _follow(open_link: Callable[..., Link], build: Build, *, drains: bool) -> None:
    def leave(cause: str) -> None:
        _report(cause)
        _exit_now()

    link = open_link(leave)
    if drains:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: link.ask_to_stop())
    else:
        # Launchers pass Ctrl-C to every process, and in a chat it only ends an answer.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    link.start()
    if failure := follow(link, build):
        raise ElmError(f"Process 0 failed: {failure}")


def _report(cause: str) -> None:
    console.quiet = False
    notice(f"{cause}\nThe engine needs all {jax.process_count()} processes, so this one exits.")


def _exit_now() -> NoReturn:
    """Exit at once, as JAX's orderly shutdown would wait for the lost process."""
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(1)
