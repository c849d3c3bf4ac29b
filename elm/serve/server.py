"""Bind the socket, guard it against foreign origins, and run the server until it is stopped."""

import gc
import ipaddress
import os
import signal
import socket
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import uvicorn
from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from elm.config import InferenceConfig
from elm.config.interpolation import API_KEY_VARIABLE, EnvironmentSecret
from elm.console import notice
from elm.errors import ConfigError, ElmError
from elm.serve.errors import ApiError, error_response

DRAIN_SECONDS = 300


def resolve_access(config: InferenceConfig, host: str, *, no_auth: bool) -> InferenceConfig:
    """Return the config with the API key that the server will require. Raise if it would be open by accident."""
    key = config.api_key
    if key is None and API_KEY_VARIABLE in os.environ:
        key = EnvironmentSecret(API_KEY_VARIABLE)
    if isinstance(key, EnvironmentSecret) and not key.get_secret_value().strip():
        if config.api_key is None:
            raise ElmError(f"{API_KEY_VARIABLE} is empty. Set it to the server's API key, or unset it.")
        message = f"is read from {key.variable}, which is not set or is empty. Set it, or give inference.api_key=null."
        raise ConfigError(message, "inference.api_key")
    if key is not None and no_auth:
        source = "inference.api_key" if config.api_key is not None else API_KEY_VARIABLE
        raise ElmError(f"--no-auth asks for a server with no API key, but {source} sets one. Remove one of them.")
    with address_errors(host):
        is_open = key is None and not no_auth and not is_loopback(socket_address(host)[1][0])
    if is_open:
        raise ElmError(
            f"With no API key, anyone who can reach {host} could use this server. Set {API_KEY_VARIABLE} or "
            "inference.api_key. To serve without a key, give --no-auth, or `no_auth: true` in a serve action."
        )
    return config.model_copy(update={"api_key": key})


def socket_address(host: str) -> tuple[socket.AddressFamily, tuple]:
    family, *_, address = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0]
    return family, address


@contextmanager
def address_errors(address: str) -> Iterator[None]:
    try:
        yield
    except (OSError, OverflowError, UnicodeError) as error:
        raise ElmError(f"Cannot listen on {address}: {error}. Choose another --host or --port.") from error


def is_loopback(host: str) -> bool:
    """Names are not looked up, since a web page's author decides what its name resolves to."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


class OriginGuard:
    """Keeps web pages from using the server through a visitor's browser, and answers CORS for those that may."""

    def __init__(self, app: ASGIApp, allowed: Collection[str], host: str, address: str) -> None:
        """`host` is the name that the user gave for the `address` on which the server listens."""
        self._app, self._allowed = app, allowed
        if allowed:
            self._app = CORSMiddleware(app, allowed, ["*"], ["*"], allow_private_network=True, expose_headers=["*"])
        # Beyond loopback, clients know the server by names that it cannot know.
        self._hosts = {host.lower(), *map(_host_name, allowed)} if is_loopback(address) else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (foreign := self._foreign_header(http := HTTPConnection(scope))):
            message = f"{foreign} is not allowed. Add it to the server's inference.allowed_origins."
            response = await error_response(http, ApiError(403, message, code="origin_not_allowed"))
            return await response(scope, receive, send)
        await self._app(scope, receive, send)

    def _foreign_header(self, http: HTTPConnection) -> str | None:
        if "*" in self._allowed:
            return None
        host, origin = http.headers.get("host"), http.headers.get("origin")
        if host and self._hosts is not None and not (is_loopback(name := _host_name(host)) or name in self._hosts):
            return f"The host {host:.200}"
        if origin is not None and origin not in (*self._allowed, f"http://{host}", f"https://{host}"):
            return f"The origin {origin:.200}"
        return None


def _host_name(address: str) -> str:
    """Return the host name in an origin or a Host header. Any other text is returned unchanged."""
    with suppress(ValueError):
        return urlsplit(address if "://" in address else f"//{address}").hostname or address
    return address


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
