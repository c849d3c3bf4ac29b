"""The socket, and the process's life on it."""

import gc
import signal
import socket
import threading

import uvicorn
from fastapi import FastAPI

from elm.console import notice
from elm.serve.access import OriginGuard, address_errors, socket_address

DRAIN_SECONDS = 300


def bind(host: str, port: int) -> socket.socket:
    """Take the address before the weights load. Clients are refused until `serve` listens on it."""
    with address_errors(f"{host}:{port}"):
        family, address = socket_address(host)
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((address[0], port, *address[2:]))
    return listener


def serve(app: FastAPI, listener: socket.socket, host: str, stop: threading.Event | None = None) -> None:
    """Return once SIGTERM, Ctrl-C or `stop` has come and the requests under way are answered."""
    address, port = listener.getsockname()[:2]
    guarded = OriginGuard(app, app.state.config.allowed_origins, host, address)
    server = uvicorn.Server(uvicorn.Config(guarded, log_level="warning", timeout_graceful_shutdown=DRAIN_SECONDS))
    # uvicorn raises the signal again after draining, which by default would end the process as a failure.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)
    if stop is not None:
        threading.Thread(target=_exit_on, args=[stop, server], daemon=True).start()
    with address_errors(f"{host}:{port}"):
        listener.listen()  # Servers that start together can all bind, and only the first can listen.
    key = "no API key" if app.state.config.api_key is None else "an API key"
    notice(
        f"Serving {app.state.model_name} at http://{f'[{address}]' if ':' in address else address}:{port}/v1 with {key}"
    )
    gc.freeze()  # A full collection would go over all of JAX's objects, and stop every thread meanwhile.
    server.run([listener])


def _exit_on(stop: threading.Event, server: uvicorn.Server) -> None:
    stop.wait()
    server.should_exit = True
