"""The shape and place of a model's KV pool."""

import math

import jax
import jax.numpy as jnp
from jax.experimental.buffer_callback import buffer_callback
from jax.sharding import NamedSharding, PartitionSpec

from elm.models.causal_lm import CausalLM
from elm.ops.attention import kv_head_copies
from elm.ops.kv_cache import pool_dtype


class PoolFormat:
    def __init__(self, model: CausalLM, int8: bool) -> None:
        architecture, layout = model.description.architecture, model.runtime.layout
        copies = kv_head_copies(architecture.heads, architecture.kv_heads, layout.ways("heads"))
        self._token = (len(architecture.layers), 2 * architecture.kv_heads * copies, architecture.head_size)
        self._dtype, self._int8 = pool_dtype(model.runtime, int8), int8
        split = layout.spec(("heads",), (architecture.heads,))[0]
        self._sharding = NamedSharding(layout.mesh, PartitionSpec(None, None, None, split))

    @property
    def bytes_per_token(self) -> int:
        """On one device."""
        arrays = jax.tree.leaves(self.abstract(1, 1))
        return sum(math.prod(self._sharding.shard_shape(array.shape)) * array.dtype.itemsize for array in arrays)

    def abstract(self, pages: int, page_size: int) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct | None]:
        """The pool and its scales."""
        shape = (self._token[0], pages, page_size, *self._token[1:])
        scales = jax.ShapeDtypeStruct(shape[:-1], jnp.float32, sharding=self._sharding) if self._int8 else None
        return jax.ShapeDtypeStruct(shape, self._dtype, sharding=self._sharding), scales


def allocate(array: jax.ShapeDtypeStruct) -> jax.Array:
    """Memory of unknown content. On a CPU it is left unwritten, and so is not resident until it is used."""
    sharding = array.sharding
    if sharding.mesh.devices.flat[0].platform != "cpu":
        return jnp.zeros(array.shape, array.dtype, device=sharding)
    unwritten = buffer_callback(lambda *_: None, jax.ShapeDtypeStruct(sharding.shard_shape(array.shape), array.dtype))
    return jax.jit(
        jax.shard_map(unwritten, mesh=sharding.mesh, in_specs=(), out_specs=sharding.spec, check_vma=False)
    )()
