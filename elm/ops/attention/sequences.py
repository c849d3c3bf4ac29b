"""Attention over whole rows, for training and scoring."""

from dataclasses import replace

import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from elm.ops.attention.backends import PLAIN, choose_backend
from elm.ops.attention.kv_cache import kv_head_copies
from elm.ops.attention.spec import NO_WINDOW, CallSpec, Mask, Scoring, Spans, with_sinks
from elm.ops.runtime import Runtime
from elm.ops.scopes import kernel_scope


def attend(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    v: Float[Array, "batch keys kv_heads value_dim"],
    segment_ids: Int[Array, "batch queries"],
    scoring: Scoring,
    runtime: Runtime,
    *,
    sinks: Float[Array, "heads"] | None = None,
    bias: Float[Array, "batch heads queries keys"] | None = None,
    key_segment_ids: Int[Array, "batch keys"] | None = None,
    most_segments: int | None = None,
    ends: Int[Array, "batch queries"] | None = None,
    dropout: Float[Array, "batch heads queries keys"] | None = None,
) -> Float[Array, "batch queries heads value_dim"]:
    """Each token sees its own segment, which is contiguous. With `key_segment_ids` the keys are another row's.

    `most_segments` is a promise, as in `CallSpec`.
    With `ends`, each token sees its segment up to there. `dropout` multiplies the softmax's weights.
    """
    layout = runtime.layout
    if scoring.window >= k.shape[1]:
        scoring = replace(scoring, window=NO_WINDOW)

    def attend_shard(q: Array, k: Array, v: Array, mask: Mask, sinks: Array | None) -> Array:
        spec = CallSpec(
            platform=layout.platform,
            dtype=runtime.dtype,
            precision=runtime.precision,
            heads=q.shape[2],
            kv_heads=k.shape[2],
            head_size=q.shape[3],
            scoring=scoring,
            biased=bias is not None,
            needs_lse=sinks is not None,
            flash=runtime.attention == "flash",
            value_size=v.shape[3],
            rows=len(q),
            queries=q.shape[1],
            keys=k.shape[1],
            same_tokens=key_segment_ids is None and q.shape[1] == k.shape[1],
            most_segments=most_segments,
        )
        backend = choose_backend(spec) if dropout is None else PLAIN
        with kernel_scope(backend.name):
            return with_sinks(backend.attend(spec, q, k, v, mask), sinks)

    copies = kv_head_copies(q.shape[2], k.shape[2], layout.ways("heads"))
    k, v = (jnp.repeat(x, copies, axis=2) for x in (k, v))
    spans = scoring.spans(segment_ids) if key_segment_ids is None else _cross_spans(segment_ids, key_segment_ids)

    if ends is not None:
        # Turning `causal` off excludes the kernels that apply their own causal mask.
        spans, scoring = (spans[0], ends), replace(scoring, causal=False)

    # Queries are split along the sequence, and each part sees all the keys.
    queries = layout.spec(("batch", "seq", "heads", None), q.shape)
    keys = layout.spec(("batch", None, "heads", None), k.shape)
    tokens = layout.spec(("batch", "seq"), segment_ids.shape)
    biases = None if bias is None else layout.spec(("batch", "heads", "seq", None), bias.shape)
    scales = None if dropout is None else layout.spec(("batch", "heads", "seq", None), dropout.shape)
    masks = Mask((tokens, tokens), tokens, biases, scales)  # type: ignore[arg-type]
    sharded = layout.on_shards(attend_shard, (queries, keys, keys, masks, PartitionSpec(queries[2])), queries)
    return sharded(q, k, v, Mask(spans, segment_ids, bias, dropout), sinks)


def _cross_spans(segment_ids: Int[Array, "batch queries"], key_segment_ids: Int[Array, "batch keys"]) -> Spans:
    same = segment_ids[:, :, None] == key_segment_ids[:, None]
    first = same.argmax(-1)
    return first, first + same.sum(-1).clip(1)
