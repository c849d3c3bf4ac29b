"""Build the device mesh from the `sharding` section."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from elm.config import ShardingConfig
from elm.errors import ConfigError
from elm.parallel.hardware import compile_targets

AXES = ("dp", "fsdp", "ep", "tp", "sp", "pp")


def axis_sizes(config: ShardingConfig, device_count: int) -> dict[str, int]:
    """Return the size of every axis, in the configured order. Axes that the config leaves out have size 1."""
    assert config.axis_dims != "auto", "the builders decide it first"
    dims = list(config.axis_dims)
    fixed = math.prod(size for size in dims if size != -1)
    if device_count % fixed if -1 in dims else device_count != fixed:
        needed = f"a multiple of {fixed}" if -1 in dims else fixed
        raise ConfigError(
            f"{dims} needs {needed} devices, but there {'is' if device_count == 1 else 'are'} {device_count}. "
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
    return compile_targets() or jax.devices()


def slice_size(config: ShardingConfig) -> int:
    """Return the number of devices in one slice, which `axis_dims` describes."""
    count, slices = len(all_devices()), math.prod(config.dcn_axis_dims or ())
    if count % slices:
        raise ConfigError(f"makes {slices} slices, which do not divide {count} devices.", "sharding.dcn_axis_dims")
    return count // slices


def build_mesh(config: ShardingConfig) -> Mesh:
    """Along each axis, neighbours within a slice come before those in other slices."""
    size = slice_size(config)
    sizes = axis_sizes(config, size)
    devices = sorted(all_devices(), key=lambda device: (getattr(device, "slice_index", 0), device.process_index))
    across = (*(config.dcn_axis_dims or ()), *[1] * len(sizes))[: len(sizes)]
    slices = np.empty(math.prod(across), object)
    for index in range(len(slices)):
        slices[index] = mesh_utils.create_device_mesh(tuple(sizes.values()), devices[index * size : (index + 1) * size])
    return Mesh(np.block(slices.reshape(across).tolist()), tuple(sizes), (AxisType.Auto,) * len(sizes))
