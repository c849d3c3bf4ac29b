"""Flash attention through cuDNN, on NVIDIA GPUs, for rows that are one sequence each."""

import jax
from jax import Array

from elm.ops.attention.spec import NO_WINDOW, Attended, CallSpec, Mask, pad_tokens
from elm.ops.scopes import flops_scope
from elm.parallel.hardware import compute_capability


def supports(spec: CallSpec) -> bool:
    # Its packed form sizes its buffers by a fixed number of segments, and a row may have any number.
    if not (spec.platform == "gpu" and spec.flash and spec.one_sequence and spec.same_tokens):
        return False
    # JAX gives cuDNN's log-sum-exp no gradient.
    plain = spec.scoring.causal and spec.scoring.soft_cap is None and not (spec.biased or spec.needs_lse)
    fits = spec.head_size % 8 == 0 and spec.head_size <= (256 if compute_capability() >= 9 else 128)
    return plain and fits and spec.dtype.itemsize == 2 and spec.value_size in (None, spec.head_size)


def attend(spec: CallSpec, q: Array, k: Array, v: Array, _: Mask) -> Attended:
    """The padding comes last, where a causal mask hides it."""
    padded = (pad_tokens(x.astype(spec.dtype), 128) for x in (q, k, v))
    reach = None if spec.scoring.window == NO_WINDOW else (spec.scoring.window - 1, 0)
    with flops_scope(spec.forward_flops()):
        output = jax.nn.dot_product_attention(
            *padded, scale=spec.scoring.scale, is_causal=True, local_window_size=reach, implementation="cudnn"
        )
    return output[:, : q.shape[1]], None
