"""Logical axes, and the mesh axes that split them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

Axes = tuple[str | None, ...]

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
        return self.mesh.devices.flat[0].platform

    def ways(self, axis: str) -> int:
        return math.prod(self.mesh.shape[name] for name in RULES[axis])

    def spec(self, axes: Axes, shape: Sequence[int]) -> PartitionSpec:
        def split(axis: str | None, size: int) -> tuple[str, ...] | None:
            if axis is None or size % self.ways(axis):
                return None
            return tuple(name for name in RULES[axis] if self.mesh.shape[name] > 1) or None

        return PartitionSpec(*(split(axis, size) for axis, size in zip(axes, shape, strict=True)))

    def sharding(self, axes: Axes = (), shape: Sequence[int] = ()) -> NamedSharding:
        return NamedSharding(self.mesh, self.spec(axes, shape))

    def weight_sharding(self, axes: Axes, shape: Sequence[int]) -> NamedSharding:
        return self.sharding(axes, shape) if self.shard_weights else self.sharding()

    def constrain(self, x: jax.Array, *axes: str | None) -> jax.Array:
        return x if self.mesh.size == 1 else jax.lax.with_sharding_constraint(x, self.sharding(axes, x.shape))

    def put(self, array: np.ndarray, *axes: str | None) -> jax.Array:
        """Place a host array. Dimensions beyond `axes` are replicated."""
        axes = (*axes, *[None] * array.ndim)[: array.ndim]
        return jax.make_array_from_callback(array.shape, self.sharding(axes, array.shape), array.__getitem__)

    def on_shards(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        """Run `function` on each device's part, for kernels and loops that the compiler cannot split itself."""
        if self.mesh.size == 1:
            return function
        return jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
