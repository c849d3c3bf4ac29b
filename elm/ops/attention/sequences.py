"""Attention over whole rows, for training and scoring."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from elm.ops.attention.backends import choose_backends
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
) -> Float[Array, "batch queries heads value_dim"]:
    """Each token sees its own segment, which is contiguous. With `key_segment_ids` the keys are another row's."""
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
            length=q.shape[1] if key_segment_ids is None and q.shape[1] == k.shape[1] else None,
        )
        return _run(spec, q, k, v, mask, sinks)

    copies = kv_head_copies(q.shape[2], k.shape[2], layout.ways("heads"))
    k, v = (jnp.repeat(x, copies, axis=2) for x in (k, v))
    # The kernels take one size for all three.
    value_size = v.shape[-1]
    v = jnp.pad(v, [(0, 0)] * 3 + [(0, q.shape[-1] - value_size)])
    spans = scoring.spans(segment_ids) if key_segment_ids is None else _cross_spans(segment_ids, key_segment_ids)

    # Queries are split along the sequence, and each part sees all the keys.
    queries = layout.spec(("batch", "seq", "heads", None), q.shape)
    keys = layout.spec(("batch", None, "heads", None), k.shape)
    tokens = layout.spec(("batch", "seq"), segment_ids.shape)
    biases = None if bias is None else layout.spec(("batch", "heads", "seq", None), bias.shape)
    masks = Mask((tokens, tokens), tokens, biases)  # type: ignore[arg-type]
    sharded = layout.on_shards(attend_shard, (queries, keys, keys, masks, PartitionSpec(queries[2])), queries)
    return sharded(q, k, v, Mask(spans, segment_ids, bias), sinks)[..., :value_size]


def _run(spec: CallSpec, q: Array, k: Array, v: Array, mask: Mask, sinks: Array | None) -> Array:
    """Some kernels take only some batches, which shows only when the program runs."""
    *conditional, fallback = backends = choose_backends(spec)
    branches = [
        lambda *inputs, backend=backend: with_sinks(backend.attend(spec, *inputs), sinks) for backend in backends
    ]
    if not conditional:
        with kernel_scope(fallback.name):
            return with_sinks(fallback.attend(spec, q, k, v, mask), sinks)
    accepted = [backend.accepts(mask.segment_ids) for backend in conditional if backend.accepts]
    return jax.lax.switch(jnp.array([*accepted, True]).argmax(), branches, q, k, v, mask)


def _cross_spans(segment_ids: Int[Array, "batch queries"], key_segment_ids: Int[Array, "batch keys"]) -> Spans:
    same = segment_ids[:, :, None] == key_segment_ids[:, None]
    first = same.argmax(-1)
    return first, first + same.sum(-1).clip(1)
