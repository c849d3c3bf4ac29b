"""The pool of keys and values, and how a step's tokens find their places in it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from elm.ops.runtime import Runtime

POOL_AXES = (None, None, None, "heads", None)


class KVCache(NamedTuple):
    """The pool, and the sequences of one step. Those in use come first."""

    pool: Array
    """[layers, pages, page_size, 2 * kv_heads, head_size]. The keys of head h are at 2h, and its values at 2h + 1."""
    scales: Float[Array, "layers pages page_size slots"] | None
    """absmax / 127, when the pool is int8."""
    page_table: Int[Array, "seqs max_pages"]
    kv_lengths: Int[Array, "seqs"]
    """Counting this step's tokens. 0 for an unused slot."""
    query_starts: Int[Array, "seqs+1"]
    """Cumulative. Tokens from the last entry on are padding."""


def pool_dtype(runtime: Runtime, int8: bool) -> np.dtype:
    if int8:
        return np.dtype(np.int8)
    # XLA's CPU back end would convert a whole 16-bit float buffer to fp32 around each update.
    return np.dtype(np.uint16) if runtime.layout.platform == "cpu" and runtime.dtype.itemsize == 2 else runtime.dtype


def locate_tokens(cache: KVCache, count: int) -> tuple[Int[Array, "tokens"], Int[Array, "tokens"]]:
    """Each token's sequence, and its position there. Padding has the position -1."""
    tokens, ends = jnp.arange(count), cache.query_starts[1:]
    seqs = (tokens[:, None] >= ends[:-1]).sum(-1)
    return seqs, jnp.where(tokens < ends[-1], cache.kv_lengths[seqs] - ends[seqs] + tokens, -1)


def write(
    cache: KVCache,
    layer: Int[Array, ""],
    k: Float[Array, "tokens kv_heads dim"],
    v: Float[Array, "tokens kv_heads dim"],
) -> KVCache:
    pages, page_size = cache.pool.shape[1:3]
    seqs, positions = locate_tokens(cache, len(k))
    place = (
        layer,
        jnp.where(positions < 0, pages, cache.page_table[seqs, positions // page_size]),
        positions % page_size,
    )
    rows = jnp.stack([k, v], axis=2).reshape(len(k), -1, k.shape[-1])
    if cache.scales is not None:
        rows = rows.astype(jnp.float32)
        scales = jnp.abs(rows).max(-1) / 127
        rows = jnp.round(rows / jnp.where(scales > 0, scales, 1)[..., None]).astype(jnp.int8)
        cache = cache._replace(scales=cache.scales.at[place].set(scales, mode="drop"))
    rows = jax.lax.bitcast_convert_type(rows, cache.pool.dtype)
    return cache._replace(pool=cache.pool.at[place].set(rows, mode="drop"))


def read(cache: KVCache, layer: Array, pages: Int[Array, "pages"], dtype: np.dtype) -> Float[Array, "keys slots dim"]:
    rows = cache.pool.at[layer, pages].get(mode="promise_in_bounds")
    if cache.scales is None:
        rows = jax.lax.bitcast_convert_type(rows, dtype)
    else:
        rows = (rows * cache.scales[layer, pages][..., None]).astype(dtype)
    return rows.reshape(-1, *rows.shape[2:])
