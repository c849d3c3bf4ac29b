"""Flash attention through JAX's splash kernel, on TPUs."""

import math
from typing import Any

import jax
from jax import Array

from elm.ops.scoring import NO_WINDOW, Scoring


def splash(
    q: Array, k: Array, v: Array, segment_ids: Array, scoring: Scoring, window: int, interpret: bool = False
) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as library

    _, length, heads, _ = q.shape
    mask = library.LocalMask((length, length), (None if window == NO_WINDOW else window - 1, 0), 0)
    names = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq")
    sizes: dict[str, Any] = {f"block_{name}": math.gcd(length, 512) for name in names}
    kernel = library.make_splash_mha_single_device(
        library.MultiHeadMask([mask] * heads),
        block_sizes=library.BlockSizes(**sizes),
        attn_logits_soft_cap=scoring.soft_cap,
        residual_checkpoint_name="kept",
        interpret=interpret,
    )
    by_head = (x.swapaxes(1, 2) for x in (q * scoring.scale, k, v))
    return jax.vmap(kernel)(*by_head, library.SegmentIds(segment_ids, segment_ids)).swapaxes(1, 2)
