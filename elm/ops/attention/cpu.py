"""Flash attention and paged attention on the CPU kernels. They compute in fp32."""

import math
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from elm.ops.attention.kv_cache import KVCache, NewRows
from elm.ops.attention.spec import BACKWARD_FLOPS_RATIO, Attended, CallSpec, Mask, Scoring, Spans
from elm.ops.native.library import available, kernel
from elm.ops.scopes import flops_scope, keep_residual
from elm.process import cpu_count

_ABSENT = np.zeros(0, np.float32)


def supports(spec: CallSpec) -> bool:
    return spec.flash and not spec.paged and not spec.biased and _fits_vectors(spec)


def supports_paged(spec: CallSpec) -> bool:
    # The kernel adds a bias before it would cap the score.
    caps_bias = spec.biased and spec.scoring.soft_cap is not None
    has_types = spec.dtype != jnp.float16 and spec.kv_format != "fp8"
    return spec.paged and has_types and not caps_bias and _fits_vectors(spec)


def _fits_vectors(spec: CallSpec) -> bool:
    """The kernels read a head in whole vectors of the widest kind."""
    return spec.head_size % 16 == 0 and available(spec.platform)


def _fp32(*arrays: Array) -> list[Array]:
    return [array.astype(jnp.float32) for array in arrays]


def _floats(*shapes: tuple[int, ...]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]


def _attributes(scoring: Scoring) -> dict[str, np.float32]:
    return {"scale": np.float32(scoring.scale), "soft_cap": np.float32(scoring.soft_cap or 0)}


def attend(spec: CallSpec, q: Array, k: Array, v: Array, mask: Mask) -> Attended:
    return _flash(spec, q, k, v, mask.spans)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _flash(spec: CallSpec, q: Array, k: Array, v: Array, spans: Spans) -> tuple[Array, Array]:
    return _forward(spec, q, k, v, spans)[0]


def _forward(spec: CallSpec, q: Array, k: Array, v: Array, spans: Spans) -> tuple[tuple[Array, Array], tuple]:
    call = kernel("attention_forward", _floats(q.shape, q.shape[:-1]))
    with flops_scope(spec.forward_flops()):
        output, lse = call(*_fp32(q, k, v), *spans, **_attributes(spec.scoring))
    output = keep_residual(output.astype(q.dtype), spec.dtype)
    lse = keep_residual(lse, lse.dtype)
    return (output, lse), (q, k, v, spans, output, lse)


def _backward(spec: CallSpec, saved: tuple, cotangents: tuple[Array, Array]) -> tuple[Array, Array, Array, None]:
    q, k, v, spans, output, lse = saved
    # Split each KV head into enough parts to give every thread the same work.
    splits = min(8, cpu_count() // math.gcd(cpu_count(), k.shape[0] * k.shape[2]))
    call = kernel("attention_backward", _floats(q.shape, (splits, *k.shape), (splits, *v.shape)))
    with flops_scope(BACKWARD_FLOPS_RATIO * spec.forward_flops()):
        dq, dk, dv = call(*_fp32(q, k, v), *spans, *_fp32(output, lse, *cotangents), **_attributes(spec.scoring))
    return dq.astype(q.dtype), reduce(jnp.add, dk).astype(k.dtype), reduce(jnp.add, dv).astype(v.dtype), None


_flash.defvjp(_forward, _backward)


def attend_paged(
    spec: CallSpec, q: Array, new: NewRows, cache: KVCache, layer: Array, bias: Array | None
) -> tuple[Attended, KVCache]:
    """The kernel writes the new rows itself, in place."""
    scoring = spec.scoring
    k, v, *_ = *_fp32(*new), _ABSENT, _ABSENT
    unscaled_bias = _ABSENT if bias is None else bias.astype(jnp.float32) / scoring.scale
    inputs = [*_fp32(q), k, v, cache.page_table, cache.kv_lengths, cache.query_starts, layer, unscaled_bias]
    stores = [cache.pool] if cache.scales is None else [cache.pool, cache.scales]
    results = [jax.ShapeDtypeStruct(store.shape, store.dtype) for store in stores] + _floats(q.shape, q.shape[:-1])
    in_place = {len(inputs) + index: index for index in range(len(stores))}
    call = kernel("paged_attention", results, input_output_aliases=in_place)
    attributes = {"window": np.int64(scoring.window), "causal": scoring.causal, "chunked": scoring.chunked}
    *stores, output, lse = call(*inputs, *stores, **attributes, **_attributes(scoring))
    return (output.astype(q.dtype), lse), cache._replace(**dict(zip(("pool", "scales"), stores, strict=False)))
