"""Flash attention through cuDNN on NVIDIA GPUs, for rows that are one sequence each."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array

from elm.ops.attention.spec import BACKWARD_FLOPS_RATIO, NO_WINDOW, Attended, CallSpec, Mask, pad_tokens
from elm.ops.scopes import flops_scope, keep_residual, stand_in_scope
from elm.parallel.hardware import compute_capability

# XLA compiles calls only to handlers that it has. Any one will do, since the program never runs.
_HANDLER = "cu_threefry2x32_ffi"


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


def attend_stand_in(spec: CallSpec, q: Array, k: Array, v: Array, _: Mask) -> Attended:
    """Mimic cuDNN's buffers and FLOPs in a program that is only compiled, since cuDNN needs the driver."""
    return _attend(spec, *(pad_tokens(x.astype(spec.dtype), 128) for x in (q, k, v)))[:, : q.shape[1]], None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(spec: CallSpec, q: Array, k: Array, v: Array) -> Array:
    return _forward(spec, q, k, v)[0]


def _forward(spec: CallSpec, q: Array, k: Array, v: Array) -> tuple[Array, tuple[Array, ...]]:
    shapes = q, jax.ShapeDtypeStruct(q.shape[:-1], jnp.float32)
    output, lse = (keep_residual(x, x.dtype) for x in _call(spec.forward_flops(), shapes, q, k, v))
    return output, (q, k, v, output, lse)


def _backward(spec: CallSpec, saved: tuple[Array, ...], d_output: Array) -> tuple[Array, ...]:
    q = saved[0]
    # cuDNN sums dq in fp32, and has dk and dv for each query head.
    workspace = jax.ShapeDtypeStruct((2, *q.shape), jnp.float32)
    return tuple(_call(BACKWARD_FLOPS_RATIO * spec.forward_flops(), (*saved[:3], workspace), *saved, d_output)[:3])


def _call(flops: float, like: tuple, *inputs: Array) -> list[Array]:
    with stand_in_scope("cuDNN attention"), flops_scope(flops):
        return list(jax.ffi.ffi_call(_HANDLER, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in like])(*inputs))


_attend.defvjp(_forward, _backward)
