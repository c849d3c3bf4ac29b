"""Flash attention through cuDNN, on NVIDIA GPUs."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from elm.ops.attention.spec import NO_WINDOW, Attended, CallSpec, Mask

# cuDNN sizes its work by a fixed number of segments in each row. A batch with more goes the blockwise way.
MOST_SEGMENTS = 32


def supports(spec: CallSpec) -> bool:
    whole_tiles = spec.length is not None and spec.length % 128 == 0 and spec.head_size % 8 == 0
    # JAX gives cuDNN's log-sum-exp no gradient.
    plain = spec.scoring.causal and spec.scoring.soft_cap is None and not (spec.biased or spec.needs_lse)
    return spec.platform == "gpu" and spec.flash and spec.dtype.itemsize == 2 and whole_tiles and plain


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


def plain(spec: CallSpec, q: Array, k: Array, v: Array, _: Mask) -> Attended:
    q, k, v = (x.astype(spec.dtype) for x in (q, k, v))
    reach = None if spec.scoring.window == NO_WINDOW else (spec.scoring.window - 1, 0)
    output = jax.nn.dot_product_attention(
        q, k, v, scale=spec.scoring.scale, is_causal=True, local_window_size=reach, implementation="cudnn"
    )
    return output, None


def packed(spec: CallSpec, q: Array, k: Array, v: Array, mask: Mask) -> Attended:
    # JAX's public call has no packed form.
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    q, k, v = (x.astype(spec.dtype) for x in (q, k, v))
    lengths, offsets = segment_table(mask.segment_ids)
    output = dot_product_attention(
        q,
        k,
        v,
        q_seqlen=lengths,
        kv_seqlen=lengths,
        q_offsets=offsets,
        kv_offsets=offsets,
        scale=spec.scoring.scale,
        mask_type=MaskType.PADDING_CAUSAL,
        sliding_window_length=None if spec.scoring.window == NO_WINDOW else spec.scoring.window,
    )
    return output, None
