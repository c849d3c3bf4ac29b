"""Hardware to plan for, by name."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import jax

from elm.errors import ConfigError
from elm.parallel.hardware import Hardware, assuming

MOST_DEVICES = 4096
_GIB = 2**30
# JAX takes three quarters of a GPU, unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise.
_CARDS = {"h100": 80 * _GIB, "h200": 141 * _GIB, "a100": 80 * _GIB, "a100-40gb": 40 * _GIB}
_CHIPS = {"v5e": 16 * _GIB, "v5p": 95 * _GIB, "v6e": 32 * _GIB}


@contextmanager
def simulating(devices: str | None, gpu_share: float) -> Iterator[None]:
    """Stand in for `devices`, such as `8xH100`. Enter it before the first use of a device."""
    if devices is None:
        yield
        return
    count, name = _parse(devices)
    if (jax.config.values["jax_platforms"], jax.config.values["jax_num_cpu_devices"]) != ("cpu", count):
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", count)
    known = {card: Hardware("gpu", int(memory * gpu_share)) for card, memory in _CARDS.items()}
    known |= {chip: Hardware("tpu", memory) for chip, memory in _CHIPS.items()}
    with assuming(known.get(name)):
        yield


def _parse(devices: str) -> tuple[int, str]:
    match = re.fullmatch(r"(?:(\d{1,9})\s*x\s*)?(?:tpu[-_ ]?)?(.+)", devices.strip().lower())
    if match is None or match[2] not in (*_CARDS, *_CHIPS, "cpu") or not 1 <= int(match[1] or 1) <= MOST_DEVICES:
        kinds = ", ".join([*map(str.upper, _CARDS), *_CHIPS, "cpu"])
        raise ConfigError(
            f"--devices {devices} is not a count up to {MOST_DEVICES} and a kind, as in 8xH100. Kinds: {kinds}."
        )
    return int(match[1] or 1), match[2]
