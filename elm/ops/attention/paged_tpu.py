"""Paged attention on TPUs, through JAX's ragged kernel."""

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention
from jaxtyping import Array, Float

from elm.ops.attention.kv_cache import KVCache, NewRows, write
from elm.ops.attention.spec import NO_WINDOW, Attended, CallSpec

QUERY_BLOCK, KEY_BLOCK = 32, 512
# The kernel holds its page table in SMEM, which has 1 MiB. A quarter of that is as many sequences as one call takes.
_TABLE_ENTRIES = 2**16


def attend(
    spec: CallSpec, q: Float[Array, "tokens heads dim"], new: NewRows, cache: KVCache, layer: Array, bias: None
) -> tuple[Attended, KVCache]:
    cache, q, scoring = write(cache, layer, new, spec.dtype), q.astype(spec.dtype), spec.scoring
    _, pages, page_size, *head = cache.pool.shape

    seqs, max_pages = cache.page_table.shape
    group = min(seqs, max(_TABLE_ENTRIES // max_pages, 1))
    table = jnp.pad(cache.page_table + layer * pages, ((0, -seqs % group), (0, 0)))
    lengths = jnp.pad(cache.kv_lengths, (0, -seqs % group))
    starts = jnp.pad(cache.query_starts, (0, -seqs % group), "edge")

    def attend_group(index: Array, output: Array) -> Array:
        own_table, own_lengths = (jax.lax.dynamic_slice_in_dim(x, index * group, group) for x in (table, lengths))
        own_starts = jax.lax.dynamic_slice_in_dim(starts, index * group, group + 1)
        first, end = own_starts[0], own_starts[-1]
        result = ragged_paged_attention(
            jnp.pad(jnp.roll(q, -first, axis=0), ((0, -len(q) % QUERY_BLOCK), (0, 0), (0, 0))),
            # All layers as one pool, since slicing one out would copy it.
            cache.pool.reshape(-1, page_size, *head),
            own_lengths,
            own_table,
            own_starts - first,
            (own_lengths > 0).sum(keepdims=True),
            sm_scale=scoring.scale,
            soft_cap=scoring.soft_cap,
            sliding_window=None if scoring.window == NO_WINDOW else scoring.window,
            num_kv_pages_per_block=min(max(KEY_BLOCK // page_size, 1), max_pages),
            num_queries_per_block=QUERY_BLOCK,
        )
        tokens = jnp.arange(len(q))[:, None, None]
        return jnp.where((first <= tokens) & (tokens < end), jnp.roll(result[: len(q)], first, axis=0), output)

    # The kernel needs a sequence, so idle groups are left out.
    groups = -(-(cache.kv_lengths > 0).sum() // group)
    return (jax.lax.fori_loop(0, groups, attend_group, jnp.zeros_like(q)), None), cache
