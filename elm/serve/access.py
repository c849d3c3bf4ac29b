"""Who may use the server: its API key, and the hosts and web origins that requests may name."""

import ipaddress
import os
import socket
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from elm.config import InferenceConfig
from elm.config.secret import API_KEY_VARIABLE, EnvironmentSecret
from elm.errors import ConfigError, ElmError
from elm.serve.errors import ApiError, error_response


def resolve_access(config: InferenceConfig, host: str, *, no_auth: bool) -> InferenceConfig:
    """The config with the key that the server will demand. It refuses a server that would be open by accident."""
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
    """Of an origin or a Host header. Text that is neither is returned as it is."""
    with suppress(ValueError):
        return urlsplit(address if "://" in address else f"//{address}").hostname or address
    return address
