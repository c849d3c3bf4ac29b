"""Compiled programs, kept between runs. JAX's own store trusts an entry's bytes, and never replaces a bad one."""

import os
import zlib
from functools import cache
from pathlib import Path

import jax
from jax._src import compilation_cache
from jax._src.compilation_cache_interface import CacheInterface

from elm.console import notice_once
from elm.errors import CheckpointError
from elm.files import atomic_file, cache_directory

_CRC_BYTES = 4


class CheckedStore(CacheInterface):
    """An entry is a CRC-32 and a program. A bad one is a miss, which JAX then compiles and stores again."""

    def __init__(self, folder: Path) -> None:
        self._path = folder

    def get(self, key: str) -> bytes | None:
        try:
            entry = (self._path / key).read_bytes()
        except OSError:
            return None
        program = entry[_CRC_BYTES:]
        return program if entry[:_CRC_BYTES] == _crc(key, program) else None

    def put(self, key: str, value: bytes) -> None:
        try:
            with atomic_file(self._path / key, shared=True) as draft:
                draft.write_bytes(_crc(key, value) + value)
        except CheckpointError as error:
            cause = getattr(error.__cause__, "strerror", None)
            notice_once(f"New compiled programs are not kept, since {self._path} cannot be written: {cause}.")


@cache
def enable_compile_cache() -> None:
    """Use elm's store, unless the user has turned JAX's cache off or given it a folder.

    The settings stay, because a model or an engine compiles long after it was built.
    """
    settings = jax.config.values
    if not settings["jax_enable_compilation_cache"] or settings["jax_compilation_cache_dir"] is not None:
        return
    folder = cache_directory("xla")
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    if not os.access(folder, os.W_OK):
        # On a GPU, XLA would write its autotuning results there itself.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    # JAX has no public way to choose the store.
    compilation_cache._cache = CheckedStore(folder)


def _crc(key: str, program: bytes) -> bytes:
    return zlib.crc32(program, zlib.crc32(key.encode())).to_bytes(_CRC_BYTES)
