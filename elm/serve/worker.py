"""The thread that steps the engine, so that the event loop never waits for the device."""

import threading
import traceback
from collections.abc import Callable
from queue import SimpleQueue

from elm.console import warn
from elm.infer.engine import Engine
from elm.infer.mirror import HostLostError


class Worker(threading.Thread):
    def __init__(self, engine: Engine) -> None:
        super().__init__(name="engine", daemon=True)
        self._engine = engine
        self._tasks: SimpleQueue[Callable[[], object] | None] = SimpleQueue()

    def call(self, task: Callable[[], object]) -> None:
        """Have `task` run between two steps."""
        self._tasks.put(task)

    def stop(self) -> None:
        self._tasks.put(None)
        self.join()

    def run(self) -> None:
        engine, tasks = self._engine, self._tasks
        while task := engine.step if engine.busy and tasks.empty() else tasks.get():
            try:
                task()
            except HostLostError:  # Each step now ends its requests with an error, until the server has stopped.
                pass
            except Exception:  # The engine has ended the requests of that step, and can go on.
                warn(traceback.format_exc())
