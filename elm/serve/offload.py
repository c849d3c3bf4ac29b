"""Work that grows with a request runs on threads, so that the event loop stays free for the others."""

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
_ITEMS_AT_ONCE = 64
# Threads start as they are needed. The queue's limit bounds them, so no request waits for a free one.
_OWN = ThreadPoolExecutor(4096, "request")
# Parsing and serialising hold the GIL. More at once would only slow the engine's thread and the loop further.
_BULK = ThreadPoolExecutor(2, "bulk")


async def on_thread(work: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(_OWN, work)


async def in_bulk(work: Callable[[], T], *, large: bool = True) -> T:
    """Small work is done at once, since a thread would cost more than it does."""
    if large:
        return await asyncio.get_running_loop().run_in_executor(_BULK, work)
    await asyncio.sleep(0)  # A backlog of small work must not hold the loop either.
    return work()


def dumps(value: Any) -> str:
    """`json.dumps` with long lists in parts, since one call holds the GIL from its start to its end."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)}: {dumps(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list) and len(value) > _ITEMS_AT_ONCE:
        parts = (value[start : start + _ITEMS_AT_ONCE] for start in range(0, len(value), _ITEMS_AT_ONCE))
        return "[" + ", ".join(json.dumps(part)[1:-1] for part in parts) + "]"
    return json.dumps(value)


def with_list(fields: dict[str, Any], name: str, items: list[str]) -> str:
    """A JSON object of `fields`, and of a list whose items are JSON already."""
    return f"{json.dumps(fields)[:-1]}, {json.dumps(name)}: [{', '.join(items)}]}}"
