"""Calls to tokamax, a library of kernels that the `cuda` extra installs. It is slow to import."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib.util import find_spec

import jax

from elm.parallel.hardware import compile_targets, compute_capability


def has_tokamax() -> bool:
    """Its Mosaic GPU kernels are for Ampere, Ada, Hopper and the Blackwell of data centres."""
    return 8 <= compute_capability() < 11 and _is_installed()


@cache
def _is_installed() -> bool:
    return find_spec("tokamax") is not None


def on_target_card() -> AbstractContextManager[object]:
    """tokamax chooses its kernels for the default device."""
    return jax.default_device(compile_targets()[0]) if compile_targets() else nullcontext()
