"""Compare an attention kernel with XLA before its first use, at the shapes of the run."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from elm.ops.attention import paged_reference, xla
from elm.ops.attention.kv_cache import KVCache
from elm.ops.attention.spec import NO_WINDOW, CallSpec, Mask
from elm.ops.self_check import compiles, free_bytes, noise, self_check
from elm.parallel.hardware import compile_targets
from elm.quant.format import FORMATS

Attend = Callable[..., Any]
_TOLERANCE = 3e-2
# The last queries of each row, which are all that the slow reference computes.
_COMPARED = 384
_checked: dict[Any, list[tuple[tuple[int, ...], bool]]] = {}


def passes(name: str, attend: Attend, spec: CallSpec) -> bool:
    """Check a kernel once. A pass also holds for smaller calls of the same kind, and a failure for larger ones."""
    sizes = spec.rows, spec.queries, spec.keys, *spec.pool_pages, *spec.table_shape
    kind = replace(spec, rows=1, queries=1, keys=1, pool_pages=(1, 1), table_shape=(1, 1))
    if spec.paged:
        # The size of a step only sets the grid, and the check has steps of its own.
        sizes = sizes[3:]
    known = _checked.setdefault((attend, kind, compile_targets()[:1]), [])
    for earlier, passed in known:
        if np.all(np.less_equal(sizes, earlier) if passed else np.less_equal(earlier, sizes)):
            return passed
    passed = (_over_pages if spec.paged else _over_rows)(name, attend, spec)
    known.append((sizes, passed))
    return passed


def _sample_segments(spec: CallSpec) -> np.ndarray:
    """Make the keys' segment ids. Unless rows are one sequence, the last has three, with padding at both ends."""
    segment_ids, tail = np.ones((spec.rows, spec.keys), np.int32), min(spec.keys, _COMPARED)
    if spec.most_segments != 1:
        segment_ids[-1, : tail // 40] = 0
        segment_ids[-1, spec.keys - tail * 3 // 5 :] = 2
        segment_ids[-1, spec.keys - tail // 4 :] = 3
    segment_ids[-1, spec.keys - tail // 20 :] = 0
    return segment_ids


def _over_rows(name: str, attend: Attend, spec: CallSpec) -> bool:
    size, value_size, tail = spec.head_size, spec.value_size or spec.head_size, slice(-_COMPARED, None)

    def reference(spec: CallSpec, q: Array, k: Array, v: Array, mask: Mask) -> Any:
        v = jnp.pad(v, [(0, 0)] * 3 + [(0, size - value_size)])
        output, lse = xla.attend_blockwise(spec, q[:, tail], k, v, jax.tree.map(lambda x: x[:, tail], mask))
        return output[..., :value_size], lse

    def with_gradients(attend: Attend, seed: Array, segment_ids: Array) -> list[Array]:
        q = noise(seed, (spec.rows, spec.queries, spec.heads, size), spec.dtype)
        k = noise(seed + 1, (spec.rows, spec.keys, spec.kv_heads, size), spec.dtype)
        v = noise(seed + 2, (spec.rows, spec.keys, spec.kv_heads, value_size), spec.dtype)
        # Each query has the mask of the key that is as far from its row's end.
        places = jnp.arange(spec.keys - spec.queries, spec.keys).clip(0)
        mask = jax.tree.map(lambda x: x[:, places], Mask(spec.scoring.spans(segment_ids), segment_ids))
        real = mask.segment_ids[:, tail, None] > 0

        def compared(*qkv: Array) -> list[Array]:
            output, lse = attend(spec, *qkv, mask)
            return [output[:, tail] * real[..., None], *([lse[:, tail] * real] if spec.needs_lse else [])]

        results, back = jax.vjp(compared, q, k, v)
        dq, dk, dv = back([noise(seed + 3, x.shape, x.dtype) for x in results])
        return [*results, dq[:, tail], dk, dv]

    inputs = np.uint32(0), _sample_segments(spec)
    return self_check(name, partial(with_gradients, attend), partial(with_gradients, reference), inputs, _TOLERANCE)


def _over_pages(name: str, attend: Attend, spec: CallSpec) -> bool:
    """A second full pool would not fit, so values are compared at the far end of the largest pool that does."""
    # The longest sequence takes several tasks.
    inputs = _, sample, layer, bias = sample_step(spec, longest=600)
    seqs, sample_pages = spec.table_shape[0], math.prod(sample.pool.shape[:2])

    def real_step(q: Array, cache: KVCache, layer: Array, bias: Array | None) -> Any:
        return attend(spec, q, (), cache, layer, bias)[0]

    shape = jax.ShapeDtypeStruct
    stores: Any = (
        shape(spec.pool_shape, sample.pool.dtype),
        shape(spec.pool_shape[:-1], jnp.float32) if spec.kv_format else None,
    )
    tables: Any = (shape(size, jnp.int32) for size in (spec.table_shape, (seqs,), (seqs + 1,)))
    queries = shape((spec.queries, spec.heads, spec.head_size), spec.dtype)
    if not compiles(name, real_step, (queries, KVCache(*stores, *tables), layer, bias)):
        return False
    if compile_targets():
        return True

    # A model's own window would reach past the sample, and so go unchecked.
    short = spec if spec.scoring.window == NO_WINDOW else replace(spec, scoring=replace(spec.scoring, window=19))
    pages = min(math.prod(spec.pool_pages), free_bytes() // 3 // sample.pool[0, 0].nbytes)

    def steps(attend: Attend, skipped: int, q: Array, cache: KVCache, layer: Array, bias: Array | None) -> list[Any]:
        pool, scales = jax.tree.map(lambda x: jnp.pad(x, [(0, 0), (skipped, 0)] + [(0, 0)] * (x.ndim - 2)), cache[:2])
        cache = cache._replace(pool=pool, scales=scales, page_table=cache.page_table + skipped)
        decoding = cache._replace(query_starts=jnp.array([0, 1, 2, 3, 3]))
        results = [attend(short, q, (), cache, layer, bias)[0], attend(short, q[:4], (), decoding, layer, bias)[0]]
        return results if spec.needs_lse else [output for output, _ in results]

    kernel = partial(steps, attend, max(pages - sample_pages, 0) // len(sample.pool))
    return self_check(name, kernel, partial(steps, paged_reference.attend, 0), inputs, _TOLERANCE)


def sample_step(spec: CallSpec, longest: int = 150) -> tuple[np.ndarray, KVCache, np.int32, np.ndarray | None]:
    """Make a step's queries, cache, layer and bias, with a decode, two prefills, an idle slot and padding."""
    assert spec.page_size is not None
    random, per_seq = np.random.default_rng(0), -(-longest // spec.page_size)
    rows = 1 if spec.latent else 2 * spec.kv_heads
    values = random.normal(size=(2, 4 * per_seq, spec.page_size, rows, spec.head_size))
    pool, scales = values.astype(spec.dtype), None
    if spec.kv_format:
        scales = np.abs(values).max(-1).astype(np.float32) / 127
        pool = (values / scales[..., None]).round().astype(FORMATS[spec.kv_format].code_dtype)
    integers = random.permutation(4 * per_seq).reshape(4, -1), [longest, 70, 5, 0], [0, 1, 41, 46, 46]
    arrays: list[Any] = [pool, scales, *(np.array(table, np.int32) for table in integers)]
    q = random.normal(size=(64, spec.heads, spec.head_size)).astype(spec.dtype)
    bias = random.normal(size=(spec.heads, 9)).astype(np.float32) if spec.biased else None
    return q, KVCache(*arrays), np.int32(1), bias
