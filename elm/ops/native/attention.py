"""Flash attention and paged attention on the CPU kernels. They compute in fp32."""

import math
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from elm.ops.native.library import available, kernel
from elm.ops.residuals import keep_residual
from elm.ops.scoring import Scoring, Spans
from elm.parallel.hardware import cpu_count


def serves(q: Array, platform: str) -> bool:
    """The kernels read a head in whole vectors of the widest kind."""
    return q.shape[-1] % 16 == 0 and available(platform)


def _fp32(*arrays: Array) -> list[Array]:
    return [array.astype(jnp.float32) for array in arrays]


def _floats(*shapes: tuple[int, ...]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]


def _attributes(scoring: Scoring) -> dict[str, np.float32]:
    return {"scale": np.float32(scoring.scale), "soft_cap": np.float32(scoring.soft_cap or 0)}


@partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def flash_attention(q: Array, k: Array, v: Array, spans: Spans, scoring: Scoring, kept_as: np.dtype) -> Array:
    return _forward(q, k, v, spans, scoring, kept_as)[0]


def _forward(q: Array, k: Array, v: Array, spans: Spans, scoring: Scoring, kept_as: np.dtype) -> tuple[Array, tuple]:
    call = kernel("attention_forward", _floats(q.shape, q.shape[:-1]))
    mixed, log_totals = call(*_fp32(q, k, v), *spans, **_attributes(scoring))
    mixed = keep_residual(mixed.astype(q.dtype), kept_as)
    return mixed, (q, k, v, spans, mixed, keep_residual(log_totals, log_totals.dtype))


def _backward(scoring: Scoring, _: np.dtype, saved: tuple, d_mixed: Array) -> tuple[Array, Array, Array, None]:
    q, k, v, spans, mixed, log_totals = saved
    # Enough parts of each KV head to give every thread the same work.
    splits = min(8, cpu_count() // math.gcd(cpu_count(), k.shape[0] * k.shape[2]))
    call = kernel("attention_backward", _floats(q.shape, (splits, *k.shape), (splits, *v.shape)))
    dq, dk, dv = call(*_fp32(q, k, v), *spans, *_fp32(mixed, log_totals, d_mixed), **_attributes(scoring))
    return dq.astype(q.dtype), reduce(jnp.add, dk).astype(k.dtype), reduce(jnp.add, dv).astype(v.dtype), None


flash_attention.defvjp(_forward, _backward)


def paged_attention(
    q: Array, k: Array, v: Array, cache: Any, layer: Array, window: Array, scoring: Scoring
) -> tuple[Array, Any]:
    """Write the new keys and values into the `KVCache` in place, and attend."""
    stores = [cache.pool] if cache.scales is None else [cache.pool, cache.scales]
    inputs = [*_fp32(q, k, v), cache.page_table, cache.kv_lengths, cache.query_starts, layer, window]
    results = _floats(q.shape) + [jax.ShapeDtypeStruct(store.shape, store.dtype) for store in stores]
    in_place = {len(inputs) + at: 1 + at for at in range(len(stores))}
    call = kernel("paged_attention", results, input_output_aliases=in_place)
    mixed, *stores = call(*inputs, *stores, **_attributes(scoring))
    return mixed.astype(q.dtype), cache._replace(**dict(zip(("pool", "scales"), stores, strict=False)))
