"""The shapes and places of a model's pools: one for each group of layers with like state."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.buffer_callback import buffer_callback

from elm.layers.stack import pool_layers
from elm.layers.state import StateKind
from elm.models.base import Model
from elm.parallel.hardware import compile_targets

# By `StateSpec.key`.
Pools = dict[str, tuple[Any, ...]]


class StateLayout:
    def __init__(self, model: Model, int8: bool) -> None:
        self._runtime, self._int8 = model.runtime, int8
        self.layers = {state: int(at[-1]) + 1 for state, at in pool_layers(model.description.spec.blocks).items()}
        self.kinds = tuple(dict.fromkeys(state.kind for state in self.layers))

    def abstract(self, pages: Mapping[StateKind, int], page_size: int) -> Pools:
        return {
            state.key: state.arrays(layers, pages[state.kind], page_size, self._runtime, self._int8)
            for state, layers in self.layers.items()
        }

    def bytes_per_page(self, kind: StateKind, page_size: int) -> int:
        """On one device, for all layers of the kind. The page of a recurrent state is a sequence's slot."""
        pools = self.abstract(dict.fromkeys(self.kinds, 1), page_size)
        arrays = jax.tree.leaves([pools[state.key] for state in self.layers if state.kind == kind])
        return sum(math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize for array in arrays)


def allocate(array: jax.ShapeDtypeStruct) -> Any:
    """Memory of unknown content. On a CPU it is left unwritten, and so is not resident until it is used."""
    sharding = array.sharding
    if compile_targets():
        return array
    if sharding.mesh.devices.flat[0].platform != "cpu":
        return jnp.zeros(array.shape, array.dtype, device=sharding)
    unwritten = buffer_callback(lambda *_: None, jax.ShapeDtypeStruct(sharding.shard_shape(array.shape), array.dtype))
    return jax.jit(
        jax.shard_map(unwritten, mesh=sharding.mesh, in_specs=(), out_specs=sharding.spec, check_vma=False)
    )()
