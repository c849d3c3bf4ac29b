"""Several hosts, as processes on 127.0.0.1 with one device each."""

import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from tests.conftest import ONE_DEVICE

TIMEOUT_SECONDS = 30
TENSOR_PARALLEL = "sharding.axis_dims=[1,1,1,-1,1]"


class Host(subprocess.Popen):
    def __init__(self, words, log):
        self._out, self._err = log.with_suffix(".out"), log.with_suffix(".err")
        with self._out.open("w") as out, self._err.open("w") as err:
            command, root = [sys.executable, "-m", *map(str, words)], Path(__file__).parent.parent
            super().__init__(command, env=ONE_DEVICE, cwd=root, stdin=subprocess.DEVNULL, stdout=out, stderr=err)

    @property
    def printed(self):
        return self._out.read_text()

    @property
    def log(self):
        return self._err.read_text()

    def wait_for(self, pattern):
        while not (found := re.search(pattern, self.log)):
            assert self.poll() is None, self.log
            time.sleep(0.05)
        return found[0]


@contextmanager
def running_hosts(folder, *words, count=2):
    """Each runs `python -m WORDS`, with the setting that joins them as the last word."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    shared = f"coordinator_address: '{address}', num_processes: {count}, timeout_seconds: {TIMEOUT_SECONDS}"
    hosts = []
    try:
        for number in range(count):
            setting = f"sharding.distributed={{{shared}, process_id: {number}}}"
            hosts.append(Host([*words, setting], folder / f"host{number}"))
        yield hosts
    finally:
        for host in hosts:
            host.kill()
            host.wait()
