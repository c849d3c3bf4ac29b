"""The threads on which the images of requests are decoded."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
# A 12-megapixel image takes over 100 MB while it is decoded, and the allocator keeps much of that for its thread.
_THREADS = ThreadPoolExecutor(2, "image")


def on_image_thread(work: Callable[[], T]) -> T:
    return _THREADS.submit(work).result()
