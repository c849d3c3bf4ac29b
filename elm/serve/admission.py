"""The limit on the work that the server holds, and noticing that a client has left."""

import asyncio
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from starlette.types import Receive

from elm.config import InferenceConfig
from elm.serve.errors import ApiError

T = TypeVar("T")


class Admission:
    """Counts the sequences or inputs that run or wait. Only the event loop uses it, so it needs no lock."""

    def __init__(self, config: InferenceConfig) -> None:
        self.limit = config.max_num_seqs + config.max_queued_requests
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
    """The result of `work`, which is cancelled if the client leaves first."""
    task, disconnect = asyncio.create_task(work), asyncio.create_task(wait_for_disconnect(receive))
    try:
        await asyncio.wait([task, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ApiError(499, "The client has left.")
        return task.result()
    finally:
        task.cancel()
        disconnect.cancel()
