"""In a program that is only compiled, an opaque call with cuDNN's buffers and arithmetic. cuDNN needs the driver."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from elm.ops.attention.spec import BACKWARD_FLOPS_RATIO, Attended, CallSpec, Mask, pad_tokens
from elm.ops.residuals import keep_residual
from elm.ops.scopes import flops_scope, stand_in_scope

# XLA compiles calls only to handlers that it has. Any one will do, since the program never runs.
_HANDLER = "cu_threefry2x32_ffi"


def attend(spec: CallSpec, q: Array, k: Array, v: Array, _: Mask) -> Attended:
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
