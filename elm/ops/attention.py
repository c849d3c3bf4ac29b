"""Attention over whole sequences, for training and scoring."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from elm.ops.blockwise_attention import blockwise_attention
from elm.ops.contract import contract
from elm.ops.flash_kernels import accelerated_attention
from elm.ops.native import attention as native
from elm.ops.residuals import keep
from elm.ops.runtime import Runtime
from elm.ops.scoring import MASKED, Scoring, Spans


def attend(
    q: Float[Array, "batch seq heads dim"],
    k: Float[Array, "batch seq kv_heads dim"],
    v: Float[Array, "batch seq kv_heads dim"],
    segment_ids: Int[Array, "batch seq"],
    window: Int[Array, ""],
    scoring: Scoring,
    runtime: Runtime,
    windows: Sequence[int] = (),
) -> Float[Array, "batch seq heads dim"]:
    """Each token sees the tokens of its own segment that lie within `window`. A segment is contiguous.

    `windows` lists all that `window` can be, for kernels that want it fixed.
    """
    layout = runtime.layout

    def attend_shard(q: Array, k: Array, v: Array, spans: Spans, segment_ids: Array, window: Array) -> Array:
        if runtime.attention == "flash" and native.serves(q, layout.platform):
            return native.flash_attention(q, k, v, spans, scoring, runtime.dtype)
        q, k, v = (x.astype(runtime.dtype) for x in (q, k, v))
        if runtime.attention == "flash" and layout.platform != "cpu" and scoring.causal and q.shape[1] == k.shape[1]:
            qkv = q, k, v
            return accelerated_attention(layout.platform, qkv, segment_ids, window, windows, scoring, runtime.precision)
        if runtime.attention == "flash":
            return blockwise_attention(q, k, v, spans, scoring, runtime.precision)
        keys = jnp.arange(k.shape[1])
        visible = (spans[0][..., None] <= keys) & (keys < spans[1][..., None])
        return keep(masked_attention(q, k, v, visible, scoring, runtime.precision), runtime.dtype)

    copies = kv_head_copies(q.shape[2], k.shape[2], layout.ways("heads"))
    k, v = (jnp.repeat(x, copies, axis=2) for x in (k, v))
    # Queries are split along the sequence, and each part sees all the keys.
    queries = layout.spec(("batch", "seq", "heads", None), q.shape)
    keys = layout.spec(("batch", None, "heads", None), k.shape)
    tokens = layout.spec(("batch", "seq"), segment_ids.shape)
    spans = scoring.spans(segment_ids, window)
    parts = queries, keys, keys, tokens, tokens, PartitionSpec()
    return layout.on_shards(attend_shard, parts, queries)(q, k, v, spans, segment_ids, window)


def kv_head_copies(heads: int, kv_heads: int, ways: int) -> int:
    """How often each KV head is repeated, so that every device has those of its own query heads."""
    return 1 if heads % ways else math.lcm(kv_heads, ways) // kv_heads


def masked_attention(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    v: Float[Array, "batch keys kv_heads dim"],
    visible: Bool[Array, "batch queries keys"],
    scoring: Scoring,
    precision: str,
) -> Float[Array, "batch queries heads dim"]:
    """The reference: it builds the whole score matrix."""
    grouped = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[-1])
    scores = scoring(contract("bqhgd,bkhd->bhgqk", grouped, k, precision))
    weights = jax.nn.softmax(jnp.where(visible[:, None, None], scores, MASKED))
    return contract("bhgqk,bkhd->bqhgd", weights.astype(v.dtype), v, precision).reshape(q.shape).astype(q.dtype)
