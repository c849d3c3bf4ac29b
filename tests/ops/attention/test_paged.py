from types import SimpleNamespace

import jax
import numpy as np
import pytest

from elm.layers.state import PAGED, KVState
from elm.ops.attention import backends, paged_reference
from elm.ops.attention.kv_cache import KVCache, kv_head_copies, pool_dtype
from elm.ops.attention.paged import attend_paged
from elm.ops.attention.spec import NO_WINDOW, CallSpec, Scoring
from elm.parallel.hardware import Hardware, assuming

HEADS, SIZE, PAGE, SPARE_PAGE = 4, 16, 8, 80
PLAIN = {"dtype": "float32", "kv_format": None, "tp": 1, "window": NO_WINDOW, "soft_cap": None, "causal": True}
PLAIN |= {"sinks": None, "bias": None, "latent": False, "chunked": False, "tolerance": 1e-5}
CASES = {
    "plain": {},
    "window, cap and sinks on four devices": {"tp": 4, "window": 21, "soft_cap": 2.0, "sinks": np.arange(4.0)},
    "bf16": {"dtype": "bfloat16", "window": 130, "tolerance": 3e-2},
    "int8": {"kv_format": "int8", "tp": 2, "tolerance": 4e-2},
    "fp8": {"kv_format": "fp8", "tolerance": 0.15},
    "latent": {"latent": True, "tp": 2},
    "bias": {"bias": np.random.default_rng(1).normal(size=(HEADS, 9)), "tp": 2},
    "chunks": {"window": 21, "chunked": True},
    "both ways": {"causal": False},
}


def by_definition(case, q, *rows):
    q, k, v = (np.asarray(x, np.float64).repeat(HEADS // x.shape[1], axis=1) for x in (q, rows[0], rows[-1]))
    scores = np.einsum("qhd,khd->hqk", q, k) / 4
    scores = scores if case.soft_cap is None else case.soft_cap * np.tanh(scores / case.soft_cap)
    distance = np.arange(len(q))[:, None] - np.arange(len(q))
    scores += 0 if case.bias is None else case.bias[:, distance.clip(0, 8)]
    weights = np.exp(scores) * (((distance >= 0) | (not case.causal)) & (distance < case.window))
    weights *= (distance <= np.arange(len(q))[:, None] % case.window) | (not case.chunked)
    total = weights.sum(-1, keepdims=True) + (0 if case.sinks is None else np.exp(case.sinks)[:, None, None])
    return np.einsum("hqk,khd->qhd", weights / total, v)


@pytest.mark.parametrize("kernels", ["native", "none"])
@pytest.mark.parametrize("name", CASES)
def test_ragged_steps_equal_dense_attention(runtime_on, monkeypatch, name, kernels):
    monkeypatch.setenv("ELM_KERNELS", kernels)
    case, random = SimpleNamespace(**PLAIN | CASES[name]), np.random.default_rng(0)
    runtime, steps = runtime_on(case.dtype, tp=case.tp), np.array([[150, 1, 7], [1, 70, 1], [9, 2, 1]])
    widths = (HEADS, 1) if case.latent else (HEADS, 2, 2)
    sequences = [[random.normal(size=(n, w, SIZE)).astype(runtime.dtype) for w in widths] for n in steps.sum(0)]
    shape = (2, SPARE_PAGE + 1, PAGE, 1 if case.latent else 4 * kv_head_copies(HEADS, 2, case.tp), SIZE)
    # All bits set is NaN in every float format: what has not been written, or has been freed, must never count.
    pool = np.full(shape, -1, f"i{pool_dtype(runtime, case.kv_format).itemsize}").view(
        pool_dtype(runtime, case.kv_format)
    )
    scales = np.full(shape[:-1], np.nan, np.float32) if case.kv_format else None
    table, untouched = random.permutation(SPARE_PAGE).reshape(4, 20), pool[0].tobytes()
    scoring = Scoring(0.25, case.causal, case.soft_cap, case.window, case.chunked)
    extras = {key: value.astype(np.float32) for key in ("sinks", "bias") if (value := getattr(case, key)) is not None}
    attend = jax.jit(
        lambda q, new, cache: attend_paged(q, new, cache, 1, scoring, runtime, kv_heads=widths[1], **extras)
    )
    for counts, ends in zip(steps, steps.cumsum(0), strict=True):
        parts = [slice(end - count, end) for count, end in zip(counts, ends, strict=True)]

        def flat(arrays, parts=parts):
            joined = np.concatenate([array[part] for array, part in zip(arrays, parts, strict=True)])
            return np.pad(joined, ((0, 160 - len(joined)), (0, 0), (0, 0)))

        for row, part in zip(table, parts, strict=False):
            row[: max(part.start + 1 - case.window, 0) // PAGE] = SPARE_PAGE
        cache = KVCache(pool, scales, table.copy(), np.append(ends, 0), np.cumsum([0, *counts, 0]))
        q, *new = map(flat, zip(*sequences, strict=True))
        output, (pool, scales, *_) = attend(q, tuple(new), cache)
        expected = [by_definition(case, *(x[:end] for x in own)) for own, end in zip(sequences, ends, strict=True)]
        np.testing.assert_allclose(np.asarray(output, np.float64), flat(expected), atol=case.tolerance)
    assert np.asarray(pool[0]).tobytes() == untouched


@pytest.mark.parametrize("window", [NO_WINDOW, 21])
def test_draft_tokens_have_the_bits_of_single_steps(runtime_on, window):
    runtime, random, known, drafts = runtime_on("float32"), np.random.default_rng(0), 41, 15
    q, k, v = (random.normal(size=(drafts, heads, SIZE)).astype(np.float32) for heads in (HEADS, 2, 2))
    pool, table = random.normal(size=(1, 8, PAGE, 4, SIZE)).astype(np.float32), np.arange(8)[None]

    def attend(pool, start, end):
        cache = KVCache(pool, None, table, np.array([known + end]), np.array([0, end - start]))
        new = k[start:end], v[start:end]
        return attend_paged(q[start:end], new, cache, 0, Scoring(0.25, window=window), runtime, kv_heads=2)

    together, _ = attend(pool, 0, drafts)
    for token in range(drafts):
        alone, (pool, *_) = attend(pool, token, token + 1)
        np.testing.assert_array_equal(alone[0], together[token])


def test_an_unused_slot_adds_no_key_blocks_to_a_chunked_decode(monkeypatch):
    reads, read = [], paged_reference.read

    def counted(*arguments):
        jax.debug.callback(lambda: reads.append(1))
        return read(*arguments)

    monkeypatch.setattr(paged_reference, "read", counted)
    sizes = {"heads": HEADS, "kv_heads": HEADS, "head_size": SIZE, "page_size": PAGE}
    scoring = Scoring(0.25, window=8192, chunked=True)
    spec = CallSpec(platform="gpu", dtype=np.dtype("float32"), precision="highest", scoring=scoring, **sizes)
    random = np.random.default_rng(0)
    q, pool = (random.normal(size=shape).astype(np.float32) for shape in ((2, HEADS, SIZE), (1, 1, PAGE, 8, SIZE)))
    cache = KVCache(pool, None, np.zeros((2, 1), np.int32), np.array([PAGE, 0]), np.array([0, 1, 1]))
    (output, _), _ = jax.jit(lambda cache: paged_reference.attend(spec, q, (), cache, 0, None, batched=True))(cache)
    expected = by_definition(SimpleNamespace(**PLAIN), q[:1].repeat(PAGE, 0), pool[0, 0, :, ::2], pool[0, 0, :, 1::2])
    np.testing.assert_allclose(output[0], expected[-1], atol=1e-5)
    jax.effects_barrier()
    assert len(reads) == 1


@pytest.mark.parametrize(
    ("platform", "kv_heads", "size", "tp", "stored"),
    [("tpu", 3, 64, 1, (4, 128)), ("tpu", 6, 40, 2, (4, 128)), ("gpu", 4, 96, 1, (4, 192))],
)
def test_heads_of_odd_sizes_lie_side_by_side(runtime_on, monkeypatch, platform, kv_heads, size, tp, stored):
    monkeypatch.setattr(backends, "BACKENDS", backends.BACKENDS[-1:])
    random, heads = np.random.default_rng(0), 3 * kv_heads
    q, k, v = (random.normal(size=(20, count, size)).astype(np.float32) for count in (heads, kv_heads, kv_heads))
    sinks = random.normal(size=heads).astype(np.float32)
    with assuming(Hardware(platform, 2**30)):
        runtime = runtime_on(tp=tp)
        pool, _ = KVState(PAGED, heads, kv_heads, size).arrays(1, 3, PAGE, runtime, None)
        assert pool.shape[3:] == stored
        cache = KVCache(np.zeros(pool.shape, pool.dtype), None, np.arange(3)[None], np.array([20]), np.array([0, 20]))
        run = jax.jit(
            lambda q, new, cache: attend_paged(q, new, cache, 0, Scoring(0.2), runtime, kv_heads=kv_heads, sinks=sinks)
        )
        output, cache = run(q, (k, v), cache)
        # A layer that shares another's keys brings none.
        shared, _ = run(q, (), cache)
    weights = np.tril(np.exp(0.2 * np.einsum("qhd,khd->hqk", q, k.repeat(3, axis=1))))
    weights /= weights.sum(-1, keepdims=True) + np.exp(sinks)[:, None, None]
    for found in (output, shared):
        np.testing.assert_allclose(found, np.einsum("hqk,khd->qhd", weights, v.repeat(3, axis=1)), atol=1e-5)
