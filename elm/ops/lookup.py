"""Look up embeddings that are sharded. Left to itself, XLA would gather the whole batch for their gradient."""

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from elm.ops.common import Hidden, Ids
from elm.ops.runtime import Runtime


def look_up_rows(table: Float[Array, "vocab embed"], ids: Ids, runtime: Runtime) -> Hidden:
    """Each device reads its columns for the tokens of its whole fsdp group, and the group then trades them."""
    layout = runtime.layout
    tokens, (tp, fsdp) = layout.spec(("batch", "seq"), ids.shape), layout.spec(("vocab", "embed"), table.shape)
    if fsdp is None or tokens[0] is None or not layout.shard_weights:
        return table[ids]

    # The gradient is summed over tokens in the stored dtype, and over replicas in the narrower dtype.
    stored = table.dtype
    table = table.astype(min(stored, runtime.exchange_dtype, key=lambda dtype: dtype.itemsize))

    def on_shard(table: Array, ids: Array) -> Array:
        table = table.astype(stored)
        ids = jax.lax.all_gather(ids, fsdp, tiled=True)
        if tp is not None:
            ids -= jax.lax.axis_index(tp) * len(table)
        is_here = (ids >= 0) & (ids < len(table))
        rows = jnp.where(is_here[..., None], table[ids.clip(0, len(table) - 1)], 0).astype(runtime.exchange_dtype)
        rows = jax.lax.all_to_all(rows, fsdp, split_axis=0, concat_axis=2, tiled=True)
        return rows if tp is None else jax.lax.psum(rows, tp)

    return layout.on_shards(on_shard, (PartitionSpec(tp, fsdp), tokens), PartitionSpec(*tokens, None))(table, ids)
