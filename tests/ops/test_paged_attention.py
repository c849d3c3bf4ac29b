import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

from elm.ops.attention import kv_head_copies
from elm.ops.kv_cache import KVCache, pool_dtype
from elm.ops.paged_attention import attend_paged
from elm.ops.runtime import Runtime
from elm.ops.scoring import NO_WINDOW, Scoring
from elm.parallel.layout import Layout
from elm.parallel.mesh import AXES

HEADS, KV_HEADS, SIZE, PAGE = 4, 2, 16, 8


def runtime_of(dtype, tp):
    mesh = Mesh(np.array(jax.devices()[:tp]).reshape([tp if axis == "tp" else 1 for axis in AXES]), AXES)
    return Runtime(Layout(mesh), jnp.dtype(dtype), jnp.dtype(dtype))


def dense(q, k, v, window, soft_cap):
    q, k, v = (np.asarray(x, np.float64) for x in (q, k, v))
    k, v = (x.repeat(HEADS // KV_HEADS, axis=1) for x in (k, v))
    scores = np.einsum("qhd,khd->hqk", q, k) / 4
    scores = scores if soft_cap is None else soft_cap * np.tanh(scores / soft_cap)
    distance = np.arange(len(q))[:, None] - np.arange(len(q))
    weights = np.exp(scores) * ((distance >= 0) & (distance < window))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)


@pytest.mark.parametrize(
    ("dtype", "int8", "tp", "window", "soft_cap", "tolerance"),
    [
        ("float32", False, 1, NO_WINDOW, None, 1e-5),
        ("float32", False, 4, 21, 2.0, 1e-5),
        ("bfloat16", False, 1, 130, None, 3e-2),
        ("float32", True, 2, NO_WINDOW, None, 4e-2),
    ],
)
def test_ragged_steps_equal_dense_attention(dtype, int8, tp, window, soft_cap, tolerance):
    random, runtime = np.random.default_rng(0), runtime_of(dtype, tp)
    steps = np.array([[150, 1, 7], [1, 70, 1], [9, 2, 1]])
    sequences = [
        [random.normal(size=(length, heads, SIZE)).astype(runtime.dtype) for heads in (HEADS, KV_HEADS, KV_HEADS)]
        for length in steps.sum(0)
    ]
    expected = [dense(*sequence, window, soft_cap) for sequence in sequences]
    shape = (2, 80, PAGE, 2 * KV_HEADS * kv_head_copies(HEADS, KV_HEADS, tp), SIZE)
    # All bits set is NaN in every float format: what has not been written must never count.
    pool = np.full(shape, -1, f"i{pool_dtype(runtime, int8).itemsize}").view(pool_dtype(runtime, int8))
    scales, table = np.full(shape[:-1], np.nan, np.float32) if int8 else None, random.permutation(80).reshape(4, 20)
    attend = jax.jit(lambda *arrays: attend_paged(*arrays, 1, window, Scoring(0.25, soft_cap=soft_cap), runtime))
    untouched = pool[0].tobytes()
    for counts, ends in zip(steps, steps.cumsum(0), strict=True):
        parts = [slice(end - count, end) for count, end in zip(counts, ends, strict=True)]

        def flat(arrays, parts=parts):
            joined = np.concatenate([array[part] for array, part in zip(arrays, parts, strict=True)])
            return np.pad(joined, ((0, 160 - len(joined)), (0, 0), (0, 0)))

        cache = KVCache(pool, scales, table, np.append(ends, 0), np.cumsum([0, *counts, 0]))
        mixed, (pool, scales, *_) = attend(*map(flat, zip(*sequences, strict=True)), cache)
        np.testing.assert_allclose(np.asarray(mixed, np.float64), flat(expected), atol=tolerance)
    assert np.asarray(pool[0]).tobytes() == untouched
