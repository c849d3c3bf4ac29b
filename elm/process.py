"""Who owns the process. A command may change it for good; as a library, elm restores what it changes."""

import atexit
import gc
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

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
