"""Processes that encode rows. Three quarters of that work is Python, so threads would not help.

They are new interpreters. A fork is unsafe once JAX has threads, and multiprocessing would run the user's script again.
Every pickle here is written by the process at the other end of the pipe.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread
from typing import IO, Any

from elm.data.encoders import Example
from elm.data.encoding import Encoding, Facts
from elm.data.notes import collecting
from elm.data.tokenizer import import_transformers

Results = list[tuple[list[Example], Facts]]

_ONE_THREAD = {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class Workers:
    """They start in the background. A chunk that they cannot do gives None, and is left to the caller."""

    def __init__(self) -> None:
        self.has_failed = False
        self._ready: list[int] = []
        self._jobs: SimpleQueue[tuple[Sequence[bytes], Future[Results | None]] | None] = SimpleQueue()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._threads: list[Thread] = []

    @property
    def ready(self) -> int:
        return 0 if self.has_failed else len(self._ready)

    def start(self, encoding: Encoding, count: int) -> None:
        command = [sys.executable, "-P", "-c", "import elm.data.workers as _; _.serve()"]
        environment = os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        try:
            setup = pickle.dumps(encoding)
            for _ in range(count):
                # In a session of its own, Ctrl-C does not reach it. It ends when it is killed or its input ends.
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env=environment,
                    start_new_session=True,
                )
                self._processes.append(process)
                thread = Thread(target=self._attend, args=(process, setup, encoding.chat.fingerprint), daemon=True)
                thread.start()
                self._threads.append(thread)
        except (pickle.PicklingError, AttributeError, TypeError, OSError):  # Such as an encoder that is a lambda.
            self.has_failed = True

    def submit(self, rows: Sequence[bytes]) -> "Future[Results | None]":
        """Each row is a pickle of its place and its content."""
        future: Future[Results | None] = Future()
        self._jobs.put((rows, future))
        return future

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()
        for process in self._processes:
            with suppress(BrokenPipeError), process:  # Closes its pipes, and waits.
                pass

    def _attend(self, process: "subprocess.Popen[bytes]", setup: bytes, fingerprint: str) -> None:
        if self._ask(process, setup) != fingerprint:
            self.has_failed = True
            return
        self._ready.append(process.pid)
        while job := self._jobs.get():
            rows, future = job
            future.set_result(self._ask(process, rows))

    def _ask(self, process: "subprocess.Popen[bytes]", message: Any) -> Any:
        assert process.stdin and process.stdout
        try:
            _send(process.stdin, pickle.dumps(message))
            return pickle.load(process.stdout)
        except Exception:  # The process has died, as when memory runs out. The caller must not wait for ever.
            self.has_failed = True
            return None


def _send(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(message)
    pipe.flush()


def serve() -> None:
    """A worker's main loop."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not enter the pipe.
    import_transformers(without_torch=True)
    encoding: Encoding = pickle.loads(pickle.load(sys.stdin.buffer))
    # Recompute the fingerprint, to check that the tokenizer survived pickling.
    vars(encoding.chat).pop("fingerprint", None)
    _send(answers, pickle.dumps(encoding.chat.fingerprint))
    while True:
        rows = pickle.load(sys.stdin.buffer)
        try:
            answer = pickle.dumps(_encode(encoding, rows))
        except Exception:  # The caller meets the same fault, and raises it in its turn.
            answer = pickle.dumps(None)
        _send(answers, answer)


def _encode(encoding: Encoding, rows: Sequence[bytes]) -> Results:
    results = []
    with collecting() as notes:
        for place, row in map(pickle.loads, rows):
            facts = Facts(notes.take())
            results.append((list(encoding.examples(place, row, facts, notes)), facts))
    return results
