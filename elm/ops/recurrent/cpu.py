"""Gated linear attention on the CPU kernels. They go a token at a time, which beats XLA's many small products."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from elm.ops.native.library import kernel
from elm.ops.recurrent.chunk import Gated
from elm.ops.recurrent.slots import SlotCache
from elm.ops.runtime import Runtime
from elm.ops.scopes import flops_scope


def supports(tokens: Gated, runtime: Runtime) -> bool:
    """The kernels read values in whole vectors of the widest kind."""
    return runtime.cpu_kernels and tokens.v.shape[-1] % 16 == 0


@jax.custom_vjp
def over_rows(tokens: Gated, restarts: Bool[Array, "batch seq"]) -> Array:
    with flops_scope(_flops(tokens)):
        return kernel("recurrent_forward", _like(tokens.v))(*_arrays(tokens), restarts.astype(jnp.int32))


def _backward(saved: tuple[Gated, Array], d_output: Array) -> tuple[Gated, None]:
    tokens, restarts = saved
    arrays = _arrays(tokens)
    call = kernel("recurrent_backward", list(map(_like, arrays)))
    # It computes the states again, and then two gradients for each product.
    with flops_scope(3 * _flops(tokens)):
        dq, dk, dv, d_decay, d_beta = call(*arrays, restarts.astype(jnp.int32), d_output)
    return Gated(dq, dk, dv, d_decay.reshape(tokens.log_decay.shape), None if tokens.beta is None else d_beta), None


over_rows.defvjp(lambda tokens, restarts: (over_rows.fun(tokens, restarts), (tokens, restarts)), _backward)


def in_slots(tokens: Gated, pool: Array, cache: SlotCache, layer: Array) -> tuple[Array, Array]:
    """The kernel writes the pool in place."""
    inputs = *_arrays(tokens), cache.read_slots, cache.write_slots, cache.commit_lengths, cache.query_starts, layer
    call = kernel("recurrent_slots", [_like(tokens.v), _like(pool)], input_output_aliases={len(inputs): 1})
    output, pool = call(*inputs, pool)
    return output, pool


def _flops(tokens: Gated) -> int:
    """Each token writes and reads the state. The delta rule reads it once more."""
    return (4 if tokens.beta is None else 6) * tokens.k.size * tokens.v.shape[-1]


def _arrays(tokens: Gated) -> list[Any]:
    log_decay = tokens.log_decay.reshape(*tokens.k.shape[:-1], -1)
    return [tokens.q, tokens.k, tokens.v, log_decay, np.zeros(0, np.float32) if tokens.beta is None else tokens.beta]


def _like(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)
