"""Paged attention on TPUs, through JAX's ragged kernel."""

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention
from jaxtyping import Array, Float

from elm.ops.attention.kv_cache import KVCache, NewRows, write
from elm.ops.attention.spec import NO_WINDOW, Attended, CallSpec

QUERY_BLOCK, KEY_BLOCK = 32, 512


def attend(
    spec: CallSpec, q: Float[Array, "tokens heads dim"], new: NewRows, cache: KVCache, layer: Array, bias: None
) -> tuple[Attended, KVCache]:
    cache, q, scoring = write(cache, layer, new, spec.dtype), q.astype(spec.dtype), spec.scoring
    _, pages, page_size, *head = cache.pool.shape

    def kernel() -> Array:
        output = ragged_paged_attention(
            jnp.pad(q, ((0, -len(q) % QUERY_BLOCK), (0, 0), (0, 0))),
            # All layers as one pool, since slicing one out would copy it.
            cache.pool.reshape(-1, page_size, *head),
            cache.kv_lengths,
            cache.page_table + layer * pages,
            cache.query_starts,
            (cache.kv_lengths > 0).sum(keepdims=True),
            sm_scale=scoring.scale,
            soft_cap=scoring.soft_cap,
            sliding_window=None if scoring.window == NO_WINDOW else scoring.window,
            num_kv_pages_per_block=min(max(KEY_BLOCK // page_size, 1), cache.page_table.shape[1]),
            num_queries_per_block=QUERY_BLOCK,
        )
        return jnp.where((jnp.arange(len(q)) < cache.query_starts[-1])[:, None, None], output[: len(q)], 0)

    # The kernel needs a sequence, and the warm-up step has none.
    return (jax.lax.cond(cache.kv_lengths.max() > 0, kernel, lambda: jnp.zeros_like(q)), None), cache
