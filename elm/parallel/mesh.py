"""From the `sharding` section to a mesh."""

import math
from collections.abc import Sequence

import jax
from jax.sharding import AxisType, Mesh

from elm.config import ShardingConfig
from elm.errors import ConfigError

AXES = ("dp", "fsdp", "ep", "tp", "sp", "pp")


def axis_sizes(config: ShardingConfig, device_count: int) -> dict[str, int]:
    """The size of every axis, in the configured order. Axes that the config leaves out have size 1."""
    if config.axis_dims == "auto":
        raise ConfigError("cannot be chosen automatically yet. Give one size for each axis.", "sharding.axis_dims")
    dims = list(config.axis_dims)
    fixed = math.prod(size for size in dims if size != -1)
    if device_count % fixed if -1 in dims else device_count != fixed:
        needed = f"a multiple of {fixed}" if -1 in dims else fixed
        raise ConfigError(
            f"{dims} needs {needed} devices and there {'is' if device_count == 1 else 'are'} {device_count}. "
            f"{_fitting_dims(config.axis_names, dims, device_count)} would fit.",
            "sharding.axis_dims",
        )
    sizes = {
        name: device_count // fixed if size == -1 else size for name, size in zip(config.axis_names, dims, strict=True)
    }
    return sizes | {name: 1 for name in AXES if name not in sizes}


def _fitting_dims(names: Sequence[str], dims: Sequence[int], device_count: int) -> list[int]:
    """Keep as much of each size as divides the devices, and let one axis take the rest."""
    open_axis = names.index("fsdp") if "fsdp" in names else 0
    fitting = [-1] * len(dims)
    for axis in reversed(range(len(dims))):
        if axis != open_axis:
            fitting[axis] = math.gcd(abs(dims[axis]), device_count)
            device_count //= fitting[axis]
    return fitting


def all_devices() -> Sequence[jax.Device]:
    return jax.devices()


def build_mesh(config: ShardingConfig) -> Mesh:
    devices = all_devices()
    sizes = axis_sizes(config, len(devices))
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes), devices=devices)
