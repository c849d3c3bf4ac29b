"""Build the device mesh from the `sharding` section, and map logical axes onto it."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from elm.config import ShardingConfig
from elm.errors import ConfigError
from elm.parallel.hardware import compile_targets, platform_of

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


Axes = tuple[str | None, ...]
MeshAxes = tuple[str, ...] | None
"""The mesh axes that split one dimension."""

RULES: dict[str, tuple[str, ...]] = {
    "batch": ("dp", "fsdp", "ep"),
    "seq": ("sp",),
    "embed": ("fsdp",),
    "heads": ("tp",),
    "mlp": ("tp",),
    "vocab": ("tp",),
    "experts": ("ep",),
    "layers": ("pp",),
}


@dataclass(frozen=True)
class Layout:
    """A mesh with its rules. A dimension that its mesh axes do not divide is replicated over them."""

    mesh: Mesh
    shard_weights: bool = True

    @property
    def platform(self) -> str:
        return platform_of(self.mesh.devices.flat[0])

    @property
    def only_compiles(self) -> bool:
        """Whether its devices are planned for, and hold no arrays."""
        return self.mesh.devices.flat[0] in compile_targets()

    def compiling(self) -> AbstractContextManager[object]:
        """Pallas asks the abstract mesh which card it lowers for, where that is not the one at hand."""
        return jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh) if self.only_compiles else nullcontext()

    def ways(self, axis: str) -> int:
        return math.prod(self.mesh.shape[name] for name in RULES[axis])

    def spec(self, axes: Axes, shape: Sequence[int]) -> PartitionSpec:
        def split(axis: str | None, size: int) -> MeshAxes:
            if axis is None or size % self.ways(axis):
                return None
            return tuple(name for name in RULES[axis] if self.mesh.shape[name] > 1) or None

        return PartitionSpec(*(split(axis, size) for axis, size in zip(axes, shape, strict=True)))

    def sharding(self, axes: Axes = (), shape: Sequence[int] = ()) -> NamedSharding:
        return NamedSharding(self.mesh, self.spec(axes, shape))

    def weight_sharding(self, axes: Axes, shape: Sequence[int]) -> NamedSharding:
        """A stack that the pipeline's stages do not divide is stored split along its width instead."""
        if not self.shard_weights:
            return self.sharding()
        spec = list(self.spec(axes, shape))
        if "layers" in axes and shape[0] % self.ways("layers"):
            for dim in reversed(range(1, len(shape))):
                names = (*RULES.get(axes[dim] or "", ()) * (spec[dim] is not None), *RULES["layers"])
                if shape[dim] % math.prod(self.mesh.shape[name] for name in names) == 0:
                    spec[dim] = tuple(name for name in names if self.mesh.shape[name] > 1)
                    break
        return NamedSharding(self.mesh, PartitionSpec(*spec))

    def constrain(self, x: jax.Array, *axes: str | None) -> jax.Array:
        return x if self.mesh.size == 1 else self.constrain_to(x, self.spec(axes, x.shape))

    def constrain_to(self, x: jax.Array, spec: PartitionSpec) -> jax.Array:
        return jax.lax.with_sharding_constraint(x, NamedSharding(self._current_mesh(), spec))

    def put(self, array: np.ndarray, *axes: str | None) -> Any:
        """Place a host array. Dimensions beyond `axes` are replicated."""
        axes = (*axes, *[None] * array.ndim)[: array.ndim]
        sharding = self.sharding(axes, array.shape)
        if self.only_compiles:
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    def on_shards(self, function: Callable[..., Any], in_specs: PyTree, out_specs: PyTree) -> Callable[..., Any]:
        """Run `function` on each device's part, for kernels and loops that the compiler cannot split itself."""
        if self.mesh.size == 1:
            return function
        mesh = self._current_mesh()
        free = set(mesh.axis_names) - set(jax.sharding.get_abstract_mesh().manual_axes)
        return jax.shard_map(
            function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, axis_names=free, check_vma=False
        )

    def _current_mesh(self) -> Mesh | jax.sharding.AbstractMesh:
        """Within a pipeline stage, `pp` is split already."""
        within = jax.sharding.get_abstract_mesh()
        return within if within.manual_axes else self.mesh
