"""Failures that CPU processes do not show, with both ends of the link in one process."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from types import SimpleNamespace

import pytest

from elm.infer.multihost import HostLostError, Leader, follow, mirrored
from elm.parallel.link import Link


class Collective:
    """As on a GPU, it waits for the other hosts whatever has become of them."""

    leader = None

    def __init__(self, wait):
        self.wait = wait

    @mirrored
    def step(self):
        self.wait()


def test_a_step_that_fails_on_a_follower_frees_the_leader_from_its_collective(capsys):
    def run_out_of_memory():
        raise MemoryError("No room.")

    (near, far), causes, never = socket.socketpair(), SimpleQueue(), threading.Event()
    leading, following = Link({1: near}, 30, causes.put), Link({0: far}, 30, lambda _: None)
    leading.start()
    following.start()
    runner = Collective(never.wait)
    with ThreadPoolExecutor() as threads:
        follower = threads.submit(follow, following, lambda: SimpleNamespace(runners=[Collective(run_out_of_memory)]))
        Leader(leading).build(lambda: SimpleNamespace(runners=[runner]))
        for _ in range(2):
            with pytest.raises(HostLostError):
                runner.step()
    never.set()
    far.close()
    assert isinstance(follower.exception(), MemoryError)
    assert causes.get_nowait().endswith("failed: No room.")
    assert "run_out_of_memory" in capsys.readouterr().err
