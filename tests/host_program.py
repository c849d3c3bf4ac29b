"""A program that uses elm, and reports what each use has changed in its process: CONFIG REPORT ACTION..."""

import ctypes
import gc
import json
import logging
import os
import random
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np

import elm
from elm.cli import main

libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
libc.free.argtypes = [ctypes.c_void_p]
IS_MAPPED, NON_MAIN_ARENA = 2, 4
MIB = 2**20


def chunk_flags(block):
    """glibc keeps them in the low bits of the word before a block."""
    return ctypes.c_size_t.from_address(block - ctypes.sizeof(ctypes.c_size_t)).value


def flags_of_new_block(size):
    block = libc.malloc(size)
    flags = chunk_flags(block)
    libc.free(block)
    return flags


def malloc_tuning():
    """How glibc departs from its defaults. Probing creates an arena, so it is done only once, at the end."""
    if not hasattr(libc, "mallinfo2"):
        return []
    together = threading.Barrier(4)

    def probe(_):
        flags = flags_of_new_block(4096)
        together.wait()
        return flags & NON_MAIN_ARENA

    # At its limit of arenas, glibc hands them out in turn, so a single thread may get the main one by chance.
    with ThreadPoolExecutor(together.parties) as threads:
        one_arena = not any(list(threads.map(probe, range(together.parties))))
    # Freeing a mapped block raises the threshold for mapping past its size, unless `mallopt` has been called.
    flags_of_new_block(31 * MIB)
    blocks = [libc.malloc(30 * MIB) for _ in range(64)]  # More than the heap has free. No page is touched.
    fixed_threshold = any(chunk_flags(block) & IS_MAPPED for block in blocks)
    return ["one_arena"] * one_arena + ["fixed_threshold"] * fixed_threshold


def process_state():
    loggers = [logging.root, logging.getLogger("absl")]
    state = {
        "hooks": (sys.unraisablehook, sys.excepthook, threading.excepthook, warnings.showwarning),
        "streams": (sys.stdin, sys.stdout, sys.stderr),
        "descriptors": [(os.fstat(fd).st_dev, os.fstat(fd).st_ino) for fd in range(3)],
        "signals": [signal.getsignal(number) for number in sorted(signal.valid_signals())],
        "gc": (gc.get_threshold(), gc.isenabled()),
        "random": (random.getstate(), np.random.get_state()[1].tobytes()),
        "directory": Path.cwd(),
    }
    state |= {f"logger.{each.name}": (each.level, [*each.handlers], [*each.filters]) for each in loggers}
    state |= {f"environ.{name}": value for name, value in os.environ.items()}
    state |= {f"jax.{name}": value for name, value in jax.config.values.items()}
    return state


def report_changes(config, report, *actions):
    uses = {
        "model": lambda: elm.build_model(config),
        "engine": lambda: elm.build_engine(config).generate(["Hi"], elm.SamplingParams(max_tokens=2)),
        "train": lambda: elm.build_trainer(config).train(),
        "command": lambda: main(["train", config]),
    }
    before, changes = process_state(), {}
    for action in actions:
        uses[action]()
        after = process_state()
        changes[action] = sorted(key for key in before | after if before.get(key) != after.get(key))
    Path(report).write_text(json.dumps(changes | {"malloc": malloc_tuning()}))


if __name__ == "__main__":
    report_changes(*sys.argv[1:])
