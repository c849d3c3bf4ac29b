"""Flash attention through cuDNN on NVIDIA GPUs."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from elm.ops.attention.spec import BACKWARD_FLOPS_RATIO, NO_WINDOW, Attended, CallSpec, Mask, pad_tokens
from elm.ops.common import Ids, starts
from elm.ops.scopes import flops_scope, keep_residual, stand_in_scope
from elm.parallel.hardware import compute_capability

# The packed form sizes its buffers by a fixed number of segments in a row.
MOST_SEGMENTS = 16
_MOST_WORKSPACE_BYTES = 2**30
# XLA compiles calls only to handlers that it has. Any one will do, since the program never runs.
_HANDLER = "cu_threefry2x32_ffi"


def supports(spec: CallSpec) -> bool:
    if not (spec.platform == "gpu" and spec.flash and spec.most_segments and spec.same_tokens):
        return False
    # JAX gives cuDNN's log-sum-exp no gradient.
    plain = spec.scoring.causal and spec.scoring.soft_cap is None and not (spec.biased or spec.needs_lse)
    fits = spec.head_size % 8 == 0 and spec.head_size <= (256 if compute_capability() >= 9 else 128)
    has_form = compute_capability() >= (8 if spec.most_segments == 1 else 9)
    same_sizes = spec.value_size in (None, spec.head_size)
    has_room = _rows_at_once(spec) > 0
    return plain and fits and has_form and has_room and spec.dtype.itemsize == 2 and same_sizes


def _workspace(spec: CallSpec) -> tuple[int, ...]:
    """cuDNN sums dq in fp32, and has dk and dv for each query head. Each segment may take a whole row's room."""
    return 2, spec.rows * (spec.most_segments or 1), spec.queries, spec.heads, spec.head_size


def packed_workspace_bytes(query_values: float) -> float:
    return min(8 * MOST_SEGMENTS * query_values, _MOST_WORKSPACE_BYTES)


def _rows_at_once(spec: CallSpec) -> int:
    if spec.most_segments == 1:
        return spec.rows
    return _MOST_WORKSPACE_BYTES // (4 * math.prod(_workspace(replace(spec, rows=1))))


def _in_groups(call: Callable[..., Array], spec: CallSpec, q: Array, k: Array, v: Array, mask: Mask) -> Attended:
    """The padding comes last, where a causal mask hides it."""
    arrays = *(pad_tokens(x.astype(spec.dtype), 128) for x in (q, k, v)), pad_tokens(mask.segment_ids, 128, "edge")
    groups = zip(*(jnp.array_split(x, -(-len(q) // _rows_at_once(spec))) for x in arrays), strict=True)
    return jnp.concatenate([call(replace(spec, rows=len(group[0])), *group) for group in groups])[:, : q.shape[1]], None


def _call_cudnn(spec: CallSpec, q: Array, k: Array, v: Array, segment_ids: Ids) -> Array:
    """JAX's public function has no packed form."""
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    options: dict[str, Any] = {"mask_type": MaskType.CAUSAL}
    if spec.most_segments and spec.most_segments > 1:
        offsets, lengths = runs(segment_ids, spec.most_segments)
        options = {"q_offsets": offsets, "kv_offsets": offsets, "q_seqlen": lengths, "kv_seqlen": lengths}
        options["mask_type"] = MaskType.PADDING_CAUSAL
    options["sliding_window_length"] = None if spec.scoring.window == NO_WINDOW else spec.scoring.window
    with flops_scope(spec.forward_flops()):
        return dot_product_attention(q, k, v, scale=spec.scoring.scale, **options)


attend = partial(_in_groups, _call_cudnn)


def runs(segment_ids: Ids, most: int) -> tuple[Int[Array, "batch most+1"], Int[Array, "batch most"]]:
    """Return where each run of equal ids begins and its length, and -1 after the last. Padding is a run too."""
    numbers = (jnp.diff(segment_ids, prepend=segment_ids[:, :1]) != 0).cumsum(1)
    lengths = (numbers[:, None] == jnp.arange(most + 1)[:, None]).sum(-1)
    return jnp.where(lengths > 0, starts(lengths, 1), -1), jnp.where(lengths > 0, lengths, -1)[:, :most]


def attend_stand_in(spec: CallSpec, q: Array, k: Array, v: Array, mask: Mask) -> Attended:
    """Mimic cuDNN's buffers and FLOPs in a program that is only compiled, since cuDNN needs the driver."""
    return _in_groups(lambda spec, q, k, v, _: _attend(spec, q, k, v), spec, q, k, v, mask)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(spec: CallSpec, q: Array, k: Array, v: Array) -> Array:
    return _forward(spec, q, k, v)[0]


def _forward(spec: CallSpec, q: Array, k: Array, v: Array) -> tuple[Array, tuple[Array, ...]]:
    shapes = q, jax.ShapeDtypeStruct(q.shape[:-1], jnp.float32)
    output, lse = (keep_residual(x, x.dtype) for x in _call(spec.forward_flops(), shapes, q, k, v))
    return output, (q, k, v, output, lse)


def _backward(spec: CallSpec, saved: tuple[Array, ...], d_output: Array) -> tuple[Array, ...]:
    workspace = jax.ShapeDtypeStruct(_workspace(spec), jnp.float32)
    return tuple(_call(BACKWARD_FLOPS_RATIO * spec.forward_flops(), (*saved[:3], workspace), *saved, d_output)[:3])


def _call(flops: float, like: tuple, *inputs: Array) -> list[Array]:
    with stand_in_scope("cuDNN attention"), flops_scope(flops):
        return list(jax.ffi.ffi_call(_HANDLER, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in like])(*inputs))


_attend.defvjp(_forward, _backward)
