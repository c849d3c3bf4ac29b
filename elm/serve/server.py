"""The socket, and the process's life on it."""

import gc
import ipaddress
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI

from elm.console import notice, warn
from elm.errors import ElmError

DRAIN_SECONDS = 300


def bind(host: str, port: int) -> socket.socket:
    """Take the address before the weights load. Clients are refused until `serve` listens on it."""
    with _named_faults(host, port):
        family, kind, protocol, _, address = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((address[0], port, *address[2:]))
    return listener


def serve(app: FastAPI, listener: socket.socket, stop: threading.Event | None = None) -> None:
    """Return once SIGTERM, Ctrl-C or `stop` has come and the requests under way are answered."""
    host, port = listener.getsockname()[:2]
    if app.state.config.api_key is None and not ipaddress.ip_address(host).is_loopback:
        warn(f"Anyone who can reach {host} can use this server. Set inference.api_key.")
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=DRAIN_SECONDS))
    # uvicorn raises the signal again after draining, which by default would end the process as a failure.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)
    if stop is not None:
        threading.Thread(target=_exit_on, args=[stop, server], daemon=True).start()
    with _named_faults(host, port):
        listener.listen()  # Servers that start together can all bind, and only the first can listen.
    notice(f"Serving {app.state.model_name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1")
    gc.freeze()  # A full collection would go over all of JAX's objects, and stop every thread meanwhile.
    server.run([listener])


def _exit_on(stop: threading.Event, server: uvicorn.Server) -> None:
    stop.wait()
    server.should_exit = True


@contextmanager
def _named_faults(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, OverflowError, UnicodeError) as error:
        raise ElmError(f"Cannot listen on {host}:{port}: {error}. Choose another --host or --port.") from error
