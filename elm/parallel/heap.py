"""Make glibc keep freed memory, since XLA's CPU back end allocates each call's scratch space anew.

Only a process that elm owns is tuned. `mallopt` cannot be read back, and any call ends glibc's adaptive thresholds.
"""

import ctypes
import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import jax
import numpy as np

from elm.process import owns_process

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_SMALL_BYTES, _PATIENCE_SECONDS = 2**27, 1.0
_libc = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_libc, "mallinfo2")


class _Usage(ctypes.Structure):
    _fields_ = (("before", ctypes.c_size_t * 7), ("in_use", ctypes.c_size_t), ("after", ctypes.c_size_t * 2))


class Heap:
    """glibc's heap while it keeps freed memory. Without `libc`, the methods do nothing."""

    def __init__(self, libc: ctypes.CDLL | None = None) -> None:
        self._libc = libc
        self._resting = self._in_use()

    def await_scratch(self) -> None:
        """XLA frees a step's scratch space just after its results are ready. A step begun before takes a second one."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (used := self._in_use()) > self._resting + _SMALL_BYTES and time.monotonic() < deadline:
            time.sleep(0.002)
        self._resting = used

    def release(self) -> None:
        if self._libc is not None:
            self._libc.malloc_trim(0)

    def _in_use(self) -> int:
        return 0 if self._libc is None else self._libc.mallinfo2().in_use


def use_one_arena() -> None:
    """Only the main arena can keep large blocks, and threads choose theirs early."""
    if _IS_GLIBC and owns_process():
        _libc.mallopt(_M_ARENA_MAX, 1)


def free_memory() -> None:
    """Give back what finished work still holds: compiled programs, arrays in reference cycles, and the heap's holes."""
    jax.clear_caches()
    gc.collect()
    if _IS_GLIBC:
        _libc.malloc_trim(0)


@contextmanager
def keeping_freed_memory(platform: str, memory: int) -> Iterator[Heap]:
    if not (_IS_GLIBC and owns_process() and platform == "cpu"):
        yield Heap()
        return
    _libc.mallinfo2.restype = _Usage
    _libc.mallopt(_M_MMAP_MAX, 0)
    _libc.mallopt(_M_TRIM_THRESHOLD, -1)
    # Lay out the heap without touching it: a hole for small blocks, a fence, and then the scratch space, on the huge
    # pages that NumPy asks for. `ulimit -v` or strict overcommit may refuse so much, and training goes on without it.
    fence = None
    with suppress(MemoryError):
        hole, fence, scratch = (np.empty(memory // part, np.uint8) for part in (32, 32, 2))
        del hole, scratch
    try:
        yield Heap(_libc)
    finally:
        del fence
        _libc.mallopt(_M_MMAP_MAX, 2**16)
        _libc.mallopt(_M_TRIM_THRESHOLD, 2**26)
        _libc.malloc_trim(0)
