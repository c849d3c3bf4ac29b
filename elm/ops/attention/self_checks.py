"""Small inputs on which an attention kernel is compared with XLA before its first use."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from elm.ops.attention import blockwise, paged_reference
from elm.ops.attention.kv_cache import KVCache
from elm.ops.attention.spec import NO_WINDOW, CallSpec, Mask
from elm.ops.self_check import self_check

Attend = Callable[..., Any]
_TOLERANCE = 3e-2


def over_rows(name: str, attend: Attend, spec: CallSpec, segments: tuple[int, ...]) -> bool:
    """`segments` are the lengths of left padding, two sequences and right padding in one row."""
    return _over_rows(name, attend, replace(_with_window(spec, 70), length=sum(segments)), segments)


def over_pages(name: str, attend: Attend, spec: CallSpec) -> bool:
    return _over_pages(name, attend, _with_window(spec, 19))


def _with_window(spec: CallSpec, window: int) -> CallSpec:
    """A model's own window would reach past these inputs, and so go unchecked."""
    return spec if spec.scoring.window == NO_WINDOW else replace(spec, scoring=replace(spec.scoring, window=window))


@cache
def _over_rows(name: str, attend: Attend, spec: CallSpec, segments: tuple[int, ...]) -> bool:
    packed = np.repeat(np.array([0, 1, 2, 0], np.int32), segments)
    segment_ids: Any = np.stack([packed, np.ones_like(packed)])
    real = (segment_ids > 0)[..., None, None]

    def with_gradients(attend: Attend, q: Array, k: Array, v: Array) -> list[Array]:
        mask = Mask(spec.scoring.spans(segment_ids), segment_ids)
        output, back = jax.vjp(lambda *qkv: attend(spec, *qkv, mask)[0], q, k, v)
        return [output * real, *back(q * real)]

    random = np.random.default_rng(0)
    shapes = [(2, len(packed), heads, spec.head_size) for heads in (spec.heads, spec.kv_heads, spec.kv_heads)]
    inputs = tuple(random.normal(size=shape).astype(spec.dtype) for shape in shapes)
    kernel, reference = partial(with_gradients, attend), partial(with_gradients, blockwise.attend)
    return self_check(name, kernel, reference, inputs, _TOLERANCE)


@cache
def _over_pages(name: str, attend: Attend, spec: CallSpec) -> bool:
    def steps(attend: Attend, q: Array, cache: KVCache, layer: Array, bias: Array | None) -> list[Any]:
        decoding = cache._replace(query_starts=jnp.array([0, 1, 2, 3, 3]))
        results = [attend(spec, q, (), cache, layer, bias)[0], attend(spec, q[:4], (), decoding, layer, bias)[0]]
        return results if spec.needs_lse else [output for output, _ in results]

    return self_check(
        name, partial(steps, attend), partial(steps, paged_reference.attend), sample_step(spec), _TOLERANCE
    )


def sample_step(spec: CallSpec) -> tuple[np.ndarray, KVCache, np.int32, np.ndarray | None]:
    """Queries, cache, layer and bias of a step: a decode, a prefill under way, a new one, an idle slot and padding."""
    assert spec.page_size is not None
    random, per_seq = np.random.default_rng(0), -(-150 // spec.page_size)
    rows = 1 if spec.latent else 2 * spec.kv_heads
    values = random.normal(size=(2, 4 * per_seq, spec.page_size, rows, spec.head_size))
    scales = np.abs(values).max(-1).astype(np.float32) / 127
    pool = (values / scales[..., None]).round().astype(np.int8) if spec.int8 else values.astype(spec.dtype)
    integers = random.permutation(4 * per_seq).reshape(4, -1), [150, 70, 5, 0], [0, 1, 41, 46, 46]
    arrays: list[Any] = [pool, scales if spec.int8 else None, *(np.array(table, np.int32) for table in integers)]
    q = random.normal(size=(64, spec.heads, spec.head_size)).astype(spec.dtype)
    bias = random.normal(size=(spec.heads, 9)).astype(np.float32) if spec.biased else None
    return q, KVCache(*arrays), np.int32(1), bias
