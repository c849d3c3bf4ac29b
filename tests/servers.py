"""A real `elm serve` process on a free loopback port."""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests.conftest import ONE_DEVICE


@contextmanager
def running_server(*arguments):
    """Yield the process and its address."""
    with tempfile.NamedTemporaryFile() as log:
        command = [sys.executable, "-m", "elm", "serve", *map(str, arguments), "--port", "0"]
        process = subprocess.Popen(command, env=ONE_DEVICE, stderr=log)
        try:
            while not (found := re.search(r"(http://127.0.0.1:\d+)/v1", Path(log.name).read_text())):
                assert process.poll() is None, Path(log.name).read_text()
                time.sleep(0.05)
            yield process, found[1]
        finally:
            process.kill()
            process.wait()
        assert "Traceback" not in Path(log.name).read_text(), Path(log.name).read_text()
