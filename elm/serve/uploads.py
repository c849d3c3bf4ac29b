"""A limit on the large request bodies in memory. The others wait unread, so that their clients hold the bytes."""

import asyncio

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from elm.serve.admission import Admission
from elm.serve.errors import ApiError

LARGE_BODY_BYTES = 2**17
STALL_SECONDS = 60
# So many requests are read and prepared ahead of those that run.
_AHEAD = 2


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
