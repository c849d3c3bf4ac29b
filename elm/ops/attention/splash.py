"""Flash attention through JAX's splash kernel, on TPUs."""

import math
from typing import Any

import jax
from jax import Array

from elm.ops.attention.spec import NO_WINDOW, Attended, CallSpec, Mask, pad_tokens


def supports(spec: CallSpec) -> bool:
    plain = spec.scoring.causal and not (spec.biased or spec.needs_lse)
    return spec.platform == "tpu" and spec.flash and spec.same_tokens and not spec.paged and plain


def attend(spec: CallSpec, q: Array, k: Array, v: Array, mask: Mask, interpret: bool = False) -> Attended:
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
