"""A feed-forward part over a long sequence, a chunk of tokens at a time. Only one chunk's activations then exist."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from elm.layers.lora import for_chunk
from elm.layers.router import Load
from elm.ops.runtime import Runtime
from elm.parallel.layout import Layout

# Per device. Each chunk gathers or unpacks the weights again, which is cheap beside the products of so many tokens.
CHUNK_TOKENS = 8192


def chunk_count(rows: int, length: int, layout: Layout) -> int:
    tokens = -(-rows // layout.ways("batch")) * length // layout.ways("seq")
    return 1 if tokens < 2 * CHUNK_TOKENS else min(-(-tokens // CHUNK_TOKENS), length)


def in_chunks(
    feed_forward: Any, runtime: Runtime, x: Float[Array, "batch seq embed"], segment_ids: Int[Array, "batch seq"]
) -> tuple[Float[Array, "batch seq embed"], Load | None]:
    """The backward pass computes each chunk again."""
    layout, (rows, length) = runtime.layout, segment_ids.shape
    if (count := chunk_count(rows, length, layout)) == 1:
        return feed_forward(x, segment_ids)

    def cut(array: Array) -> Array:
        # A chunk takes every count-th token, so that no token leaves its device under `sp`.
        array = jnp.pad(array, [(0, 0), (0, -length % count)] + [(0, 0)] * (array.ndim - 2))
        return jnp.moveaxis(array.reshape(rows, -1, count, *array.shape[2:]), 2, 0)

    @jax.checkpoint
    def run(chunk: tuple[Array, Array, Array]) -> tuple[Array, Load | None]:
        number, x, segment_ids = chunk
        return for_chunk(feed_forward, number)(layout.constrain(x, "batch", "seq", None), segment_ids)

    outputs, loads = jax.lax.map(run, (jnp.arange(count), cut(x), cut(segment_ids)))
    output = jnp.moveaxis(outputs, 0, 2).reshape(rows, -1, outputs.shape[-1])[:, :length]
    return output, None if loads is None else loads.sum(0)
