"""Let a run finish its step and save before it stops."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferred_interrupts() -> Iterator[threading.Event]:
    """Turn SIGINT and SIGTERM into an event. A second SIGINT stops at once."""
    asked = threading.Event()

    def defer(number: int, _: object) -> None:
        if asked.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        asked.set()
        # The console is not safe to use from a handler.
        os.write(2, b"\nSaving after this step. Press Ctrl-C again to stop at once.\n")

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, defer) for number in numbers}
    try:
        yield asked
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
