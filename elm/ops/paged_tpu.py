"""Paged attention on TPUs, through JAX's ragged kernel."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention
from jaxtyping import Array, Float

from elm.ops.kv_cache import KVCache
from elm.ops.scoring import Scoring

QUERY_BLOCK, KEY_BLOCK = 32, 512


def paged_tpu(
    q: Float[Array, "tokens heads dim"],
    cache: KVCache,
    layer: Array,
    window: Array,
    scoring: Scoring,
    precision: str,
    reference: Callable[..., Array],
) -> Float[Array, "tokens heads dim"]:
    """The kernel takes neither a traced window nor a scale for each token, so those go to the reference."""
    _, pages, page_size, *head = cache.pool.shape

    def kernel() -> Array:
        mixed = ragged_paged_attention(
            jnp.pad(q, ((0, -len(q) % QUERY_BLOCK), (0, 0), (0, 0))),
            # All layers as one pool, since slicing one out would copy it.
            cache.pool.reshape(-1, page_size, *head),
            cache.kv_lengths,
            cache.page_table + layer * pages,
            cache.query_starts,
            (cache.kv_lengths > 0).sum(keepdims=True),
            sm_scale=scoring.scale,
            soft_cap=scoring.soft_cap,
            num_kv_pages_per_block=min(max(KEY_BLOCK // page_size, 1), cache.page_table.shape[1]),
            num_queries_per_block=QUERY_BLOCK,
        )
        return jnp.where((jnp.arange(len(q)) < cache.query_starts[-1])[:, None, None], mixed[: len(q)], 0)

    in_xla = partial(reference, q, cache, layer, window, scoring, precision)
    if cache.scales is not None:
        return in_xla()
    longest = cache.kv_lengths.max()
    return jax.lax.cond((longest > 0) & (longest <= window), kernel, in_xla)
