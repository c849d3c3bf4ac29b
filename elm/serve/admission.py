"""The limit on the work that the server holds, and noticing that a client has left."""

from collections.abc import Iterator
from contextlib import contextmanager

from starlette.types import Receive

from elm.config import InferenceConfig
from elm.serve.errors import ApiError


class Admission:
    """Counts the sequences or inputs that run or wait. Only the event loop uses it, so it needs no lock."""

    def __init__(self, config: InferenceConfig) -> None:
        self.limit = config.max_num_seqs + config.max_queued_requests
        self._load = 0

    def acquire(self, count: int, *, may_exceed: bool = False) -> None:
        """With `may_exceed`, one free place admits all `count`."""
        if self._load + (1 if may_exceed else count) > self.limit:
            raise ApiError(429, "The server's queue is full. Try again shortly.", code="rate_limit_exceeded")
        self._load += count

    def release(self, count: int) -> None:
        self._load -= count

    @contextmanager
    def holding(self, count: int, *, may_exceed: bool = False) -> Iterator[None]:
        self.acquire(count, may_exceed=may_exceed)
        try:
            yield
        finally:
            self.release(count)


async def wait_for_disconnect(receive: Receive) -> None:
    """ASGI reports a disconnect both when the client leaves and when the response is complete."""
    while (await receive())["type"] != "http.disconnect":
        pass
