"""Limit the server's load: authentication, the queue, body sizes and the threads for slow work."""

import asyncio
import codecs
import hmac
import json
import posixpath
from collections.abc import AsyncGenerator, Callable, Collection, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.datastructures import Headers
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from elm.config import InferenceConfig
from elm.infer.sampling.params import request_error
from elm.serve.errors import ApiError

T = TypeVar("T")
_ITEMS_AT_ONCE = 64
# Threads start as they are needed. The queue's limit bounds them, so no request waits for a free one.
_REQUESTS = ThreadPoolExecutor(4096, "request")
# Parsing and serialising hold the GIL. More at once would only slow the engine's thread and the loop further.
_BULK = ThreadPoolExecutor(2, "bulk")
MAX_BODY_BYTES = 8 * 2**20
MAX_IMAGES_BODY_BYTES = 64 * 2**20
_SMALL_BODY_BYTES = 2**18
Body = TypeVar("Body", bound=BaseModel)
LARGE_BODY_BYTES = 2**17
STALL_SECONDS = 60
# This many requests are read and prepared ahead of those that run.
_AHEAD = 2


async def on_thread(work: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(_REQUESTS, work)


async def in_bulk(work: Callable[[], T], *, large: bool = True) -> T:
    """Run `large` work on a thread. Small work runs at once, since a thread would cost more than it saves."""
    if large:
        return await asyncio.get_running_loop().run_in_executor(_BULK, work)
    await asyncio.sleep(0)  # A backlog of small work must not hold the loop either.
    return work()


def dumps(value: Any) -> str:
    """Serialize as `json.dumps` does, but long lists in parts, since one call holds the GIL throughout."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)}: {dumps(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list) and len(value) > _ITEMS_AT_ONCE:
        parts = (value[start : start + _ITEMS_AT_ONCE] for start in range(0, len(value), _ITEMS_AT_ONCE))
        return "[" + ", ".join(json.dumps(part)[1:-1] for part in parts) + "]"
    return json.dumps(value)


def with_list(fields: dict[str, Any], name: str, items: list[str]) -> str:
    """Return a JSON object of `fields`, and of a list whose items are JSON already."""
    return f"{json.dumps(fields)[:-1]}, {json.dumps(name)}: [{', '.join(items)}]}}"


class Admission:
    """Counts the sequences or inputs that run or wait. Only the event loop uses it, so it needs no lock."""

    def __init__(self, config: InferenceConfig) -> None:
        self.limit = config.seqs + config.max_queued_requests
        self._load = 0

    def acquire(self, count: int) -> None:
        if self._load + count > self.limit:
            raise ApiError(429, "The server's queue is full. Try again shortly.", code="rate_limit_exceeded")
        self._load += count

    def release(self, count: int) -> None:
        self._load -= count

    @contextmanager
    def holding(self, count: int) -> Iterator[None]:
        self.acquire(count)
        try:
            yield
        finally:
            self.release(count)


async def wait_for_disconnect(receive: Receive) -> None:
    """ASGI reports a disconnect both when the client leaves and when the response is complete."""
    while (await receive())["type"] != "http.disconnect":
        pass


async def until_disconnect(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """Return the result of `work`, or cancel it if the client disconnects first."""
    task, disconnect = asyncio.create_task(work), asyncio.create_task(wait_for_disconnect(receive))
    try:
        await asyncio.wait([task, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ApiError(499, "The client has left.")
        return task.result()
    finally:
        task.cancel()
        disconnect.cancel()


async def require_key(http: Request) -> None:
    if (key := http.app.state.config.api_key) is None:
        return
    scheme, _, token = http.headers.get("authorization", "").partition(" ")
    # Anthropic's clients send `x-api-key`.
    given = token if scheme.lower() == "bearer" else "", http.headers.get("x-api-key", "")
    secret = key.get_secret_value().strip().encode()
    if not any(hmac.compare_digest(candidate.strip().encode("latin-1"), secret) for candidate in given):
        raise ApiError(401, "Incorrect API key. Send it as `Authorization: Bearer KEY`.", code="invalid_api_key")


async def read_body(http: Request, kind: type[Body]) -> Body:
    """Parse the body as JSON, whatever its content type says. A field that is null counts as absent."""
    limit = MAX_IMAGES_BODY_BYTES if http.app.state.reads_images else MAX_BODY_BYTES
    content = b"".join([part async for part in _stream(http, limit)])
    parse = partial(_parse, content, kind, http.app.state.model_name, http.app.state.config.adapters)
    return await in_bulk(parse, large=len(content) > _SMALL_BODY_BYTES)


async def read_form(http: Request, limit: int) -> list[tuple[str, str | bytes]]:
    """Read the fields of a multipart body of at most `limit` bytes. A file is returned as its bytes."""
    if not http.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise ApiError(400, "The body must be multipart/form-data.")
    try:
        form = await MultiPartParser(http.headers, _stream(http, limit), max_files=1, max_fields=64).parse()
    except (MultiPartException, ValueError) as error:
        raise ApiError(400, f"The body is not a valid form: {error}") from error
    try:
        return [(name, value if isinstance(value, str) else await value.read()) for name, value in form.multi_items()]
    finally:
        await form.close()


def _parse(content: bytes, kind: type[Body], served: str, adapters: Collection[str]) -> Body:
    try:
        fields = from_json(content.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from error
    if not isinstance(fields, dict):
        raise ApiError(400, "The body must be a JSON object.")
    try:
        body = kind.model_validate({name: value for name, value in fields.items() if value is not None})
    except ValidationError as error:
        raise request_error(error) from error
    require_model(fields.get("model") or served, served, adapters)
    return body


def require_model(name: str, served: str, adapters: Collection[str] = ()) -> None:
    # A folder is served under its whole path, and clients name it as it was typed: `runs/sft/model`.
    is_base = name == served or (served.startswith("/") and served.endswith(f"/{posixpath.normpath(name)}"))
    if not is_base and name not in adapters:
        known = ", ".join(map(repr, (served, *adapters)))
        raise ApiError(
            404, f"The model {name!r:.200} does not exist. This server has {known}.", "model", "model_not_found"
        )


def chosen_adapter(http: Request, model: str | None) -> str | None:
    """Return the adapter that a body's `model` names, or None for the base."""
    return model if model in http.app.state.config.adapters else None


def answering_model(http: Request, model: str | None) -> str:
    """Return the `model` field of the reply."""
    return chosen_adapter(http, model) or http.app.state.model_name


async def _stream(http: Request, limit: int) -> AsyncGenerator[bytes, None]:
    too_large = ApiError(413, f"The body is larger than {limit // 2**20} MiB.")
    if int(http.headers.get("content-length", 0)) > limit:
        raise too_large
    size = 0
    try:
        async for part in http.stream():
            size += len(part)
            if size > limit:
                raise too_large
            yield part
    except ClientDisconnect as error:
        raise ApiError(400, "The client left before the body ended.") from error


class UploadLimit:
    """A large request holds its permit until it is answered. While it waits for one, it has a place in the queue."""

    def __init__(self, app: ASGIApp, admission: Admission, slots: int) -> None:
        self._app, self._admission, self._permits = app, admission, asyncio.Semaphore(slots + _AHEAD)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        declared = int(Headers(scope=scope).get("content-length", 0))
        size, has_permit, has_ended = 0, False, False

        async def limited() -> Message:
            nonlocal size, has_permit, has_ended
            if has_ended:
                return await receive()
            if not has_permit and max(declared, size) > LARGE_BODY_BYTES:
                with self._admission.holding(1):
                    has_permit = await self._permits.acquire()
            try:
                async with asyncio.timeout(STALL_SECONDS):
                    message = await receive()
            except TimeoutError:
                raise ApiError(408, f"No part of the body came for {STALL_SECONDS} seconds.") from None
            size, has_ended = size + len(message.get("body", b"")), not message.get("more_body")
            return message

        try:
            await self._app(scope, limited, send)
        finally:
            if has_permit:
                self._permits.release()
