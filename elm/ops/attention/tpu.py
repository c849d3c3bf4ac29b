"""Attention on TPUs, through JAX's splash and ragged paged kernels. They are imported on use, as that is slow."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from elm.ops.attention.kv_cache import KVCache, NewRows, write
from elm.ops.attention.spec import NO_WINDOW, Attended, CallSpec, Mask, pad_tokens
from elm.ops.common import StepHeads

QUERY_BLOCK, KEY_BLOCK = 32, 512
# The kernel holds its page table in SMEM, which has 1 MiB. A quarter of that is as many sequences as one call takes.
_TABLE_ENTRIES = 2**16


def supports_splash(spec: CallSpec) -> bool:
    plain = spec.scoring.causal and not (spec.biased or spec.needs_lse)
    return spec.platform == "tpu" and spec.flash and spec.same_tokens and not spec.paged and plain


def attend_splash(spec: CallSpec, q: Array, k: Array, v: Array, mask: Mask, interpret: bool = False) -> Attended:
    from jax.experimental.pallas.ops.tpu import splash_attention as library

    # The padding comes last, where a causal mask hides it.
    tokens, segment_ids = q.shape[1], pad_tokens(mask.segment_ids, 128)
    q, k, v = (pad_tokens(x.astype(spec.dtype), 128) for x in (q, k, v))
    length, scoring = q.shape[1], spec.scoring
    local = library.LocalMask((length, length), (None if scoring.window == NO_WINDOW else scoring.window - 1, 0), 0)
    names = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq")
    sizes: dict[str, Any] = {f"block_{name}": math.gcd(length, 512) for name in names}
    kernel = library.make_splash_mha_single_device(
        library.MultiHeadMask([local] * spec.heads),
        block_sizes=library.BlockSizes(**sizes),
        attn_logits_soft_cap=scoring.soft_cap,
        residual_checkpoint_name="kept",
        interpret=interpret,
    )
    by_head = (x.swapaxes(1, 2) for x in (q * scoring.scale, k, v))
    output = jax.vmap(kernel)(*by_head, library.SegmentIds(segment_ids, segment_ids))
    return output.swapaxes(1, 2)[:, :tokens], None


def supports_paged(spec: CallSpec) -> bool:
    unsupported = spec.kv_format or spec.latent or spec.biased or spec.needs_lse or spec.scoring.chunked
    return spec.platform == "tpu" and spec.paged and spec.scoring.causal and not unsupported


def attend_paged(
    spec: CallSpec, q: StepHeads, new: NewRows, cache: KVCache, layer: Array, bias: None
) -> tuple[Attended, KVCache]:
    from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

    cache, q, scoring = write(cache, layer, new, spec.dtype), q.astype(spec.dtype), spec.scoring
    _, pages, page_size, *head = cache.pool.shape

    seqs, max_pages = cache.page_table.shape
    group = min(seqs, max(_TABLE_ENTRIES // max_pages, 1))
    table = jnp.pad(cache.page_table + layer * pages, ((0, -seqs % group), (0, 0)))
    lengths = jnp.pad(cache.kv_lengths, (0, -seqs % group))
    starts = jnp.pad(cache.query_starts, (0, -seqs % group), "edge")

    def attend_group(index: Array, output: Array) -> Array:
        group_table, group_lengths = (jax.lax.dynamic_slice_in_dim(x, index * group, group) for x in (table, lengths))
        group_starts = jax.lax.dynamic_slice_in_dim(starts, index * group, group + 1)
        first, end = group_starts[0], group_starts[-1]
        result = ragged_paged_attention(
            jnp.pad(jnp.roll(q, -first, axis=0), ((0, -len(q) % QUERY_BLOCK), (0, 0), (0, 0))),
            # Treat all layers as one pool, since slicing one out would copy it.
            cache.pool.reshape(-1, page_size, *head),
            group_lengths,
            group_table,
            group_starts - first,
            (group_lengths > 0).sum(keepdims=True),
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
