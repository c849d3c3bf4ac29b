"""Flash attention through cuDNN, on NVIDIA GPUs."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from elm.ops.scoring import NO_WINDOW, Scoring

# cuDNN sizes its work by a fixed number of segments in each row. A batch with more goes the blockwise way.
MOST_SEGMENTS = 32


def obstacle(dtype: jnp.dtype, head_size: int, scoring: Scoring) -> str | None:
    if dtype.itemsize != 2:
        return "cuDNN needs bf16 or fp16"
    if head_size % 8:
        return "cuDNN needs a head size that is a multiple of 8"
    return None if scoring.soft_cap is None else "cuDNN has no soft cap"


def _starts(segment_ids: Int[Array, "batch seq"]) -> Array:
    return jnp.diff(segment_ids, prepend=-1) != 0


def is_plain(segment_ids: Int[Array, "batch seq"]) -> Array:
    """Whether each row is one sequence with padding only at its right, which a causal mask hides by itself."""
    return ~(_starts(segment_ids) & (segment_ids > 0))[:, 1:].any()


def fits_packed(segment_ids: Int[Array, "batch seq"]) -> Array:
    return _starts(segment_ids).sum(1).max() <= MOST_SEGMENTS


def segment_table(segment_ids: Int[Array, "batch seq"]) -> tuple[Array, Array]:
    """Each segment's length and offset, filled up with -1. A stretch of padding counts as a segment."""
    length = segment_ids.shape[1]
    offsets = jax.vmap(lambda row: jnp.flatnonzero(row, size=MOST_SEGMENTS + 1, fill_value=length))(
        _starts(segment_ids)
    )
    lengths = jnp.diff(offsets)
    return jnp.where(lengths > 0, lengths, -1), jnp.where(offsets < length, offsets, -1)


def plain(q: Array, k: Array, v: Array, _: Array, scoring: Scoring, window: int) -> Array:
    reach = None if window == NO_WINDOW else (window - 1, 0)
    return jax.nn.dot_product_attention(
        q, k, v, scale=scoring.scale, is_causal=True, local_window_size=reach, implementation="cudnn"
    )


def packed(q: Array, k: Array, v: Array, segment_ids: Array, scoring: Scoring, window: int) -> Array:
    # JAX's public call has no packed form.
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    lengths, offsets = segment_table(segment_ids)
    return dot_product_attention(
        q,
        k,
        v,
        q_seqlen=lengths,
        kv_seqlen=lengths,
        q_offsets=offsets,
        kv_offsets=offsets,
        scale=scoring.scale,
        mask_type=MaskType.PADDING_CAUSAL,
        sliding_window_length=None if window == NO_WINDOW else window,
    )
