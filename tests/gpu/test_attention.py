"""Attention kernels in Mosaic GPU's interpreter, and compiled for each kind of card."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from elm.ops.attention import mosaic, paged_reference, query_blocks, tokamax
from elm.ops.attention.backends import choose_backend
from elm.ops.attention.kv_cache import KVCache
from elm.ops.attention.self_checks import sample_step
from elm.ops.attention.spec import CallSpec, Mask, Scoring

bf16_call = partial(CallSpec, platform="gpu", dtype=jnp.dtype(jnp.bfloat16), precision="default")
GROUPED = {"heads": 8, "kv_heads": 2, "head_size": 128, "scoring": Scoring(0.1, soft_cap=30.0, window=1000)}
ROWS = GROUPED | {"queries": 2000, "keys": 2000, "needs_lse": True}
PAGES = GROUPED | {"page_size": 16, "pool_pages": (32, 8192), "table_shape": (64, 8192), "queries": 64}
LATENT = {"heads": 128, "kv_heads": 1, "head_size": 576, "latent": True}
SMALL = {"heads": 3, "kv_heads": 1, "head_size": 64, "page_size": 16}


@pytest.mark.parametrize(
    ("scoring", "queries"),
    [(Scoring(0.2, soft_cap=3.0, window=37), 600), (Scoring(0.2), 600), (Scoring(0.2, causal=False), 200)],
    ids=["in windows", "causal", "part of the queries, both ways"],
)
def test_the_call_to_tokamax_means_the_definition(monkeypatch, scoring, queries):
    """Its kernels cannot be interpreted. Its XLA form stands in, with a backward pass that reads what theirs read."""
    from tokamax._src.ops.attention import base, pallas_mosaic_gpu

    def backward(self, sums, output, d_output, q, k, v, *, mask, logits_scale, logits_soft_cap, **_):
        def score(q, k):
            scores = jnp.einsum("bqhd,bkd->bhqk", q, k[:, :, 0]) * logits_scale
            return scores if logits_soft_cap is None else jnp.tanh(scores / logits_soft_cap) * logits_soft_cap

        scores, back = jax.vjp(score, q, k)
        peak, total = (x[..., None] for x in sums)
        weights = jnp.where(mask.as_array(q.shape[1], k.shape[1]), jnp.exp(scores - peak) / total, 0)
        delta = jnp.einsum("bqhd,bqhd->bhq", d_output, output)[..., None]
        dq, dk = back(weights * (jnp.einsum("bqhd,bkd->bhqk", d_output, v[:, :, 0]) - delta))
        return {"q": dq, "k": dk, "v": jnp.einsum("bhqk,bqhd->bkd", weights, d_output)[:, :, None]}

    monkeypatch.setattr(base.DotProductAttentionVjp, "__call__", backward)
    reference = partial(base.DotProductAttention, vjp=base.DotProductAttentionVjp())
    monkeypatch.setattr(pallas_mosaic_gpu, "PallasMosaicGpuFlashAttention", reference)
    sizes = {"heads": 2, "kv_heads": 1, "head_size": 16, "queries": queries, "keys": 600, "same_tokens": queries == 600}
    spec = replace(bf16_call(scoring=scoring, needs_lse=True, **sizes), dtype=np.dtype(np.float32))
    segments, random = np.repeat([[0, 1, 2, 3, 0], [1] * 5], [5, 400, 1, 185, 9], axis=1), np.random.default_rng(0)
    shapes = (queries, 2, 16), (600, 1, 16), (600, 1, 16), (queries, 2, 16), (queries, 2)
    q, k, v, *probes = (np.float32(random.normal(size=(2, *shape))) for shape in shapes)
    distance = np.subtract.outer(np.arange(600), np.arange(600))
    seen = (segments[..., None] == segments[:, None]) & (segments[:, None] > 0) & (abs(distance) < scoring.window)
    seen = (seen & ((distance >= 0) | (not scoring.causal))) | (distance == 0)

    def by_definition(q, k, v):
        scores = jnp.einsum("bqhd,bkd->bqhk", q, k[:, :, 0]) * scoring.scale
        scores = scores if scoring.soft_cap is None else jnp.tanh(scores / scoring.soft_cap) * scoring.soft_cap
        scores = jnp.where(seen[:, -queries:, None], scores, -jnp.inf)
        return jnp.einsum("bqhk,bkd->bqhd", jax.nn.softmax(scores), v[:, :, 0]), jax.nn.logsumexp(scores, -1)

    def ours(q, k, v):
        mask = jax.tree.map(lambda x: x[:, -queries:], Mask(scoring.spans(segments), segments))
        return tokamax.attend(spec, q, k, v, mask)

    def with_gradients(function):
        results, back = jax.vjp(function, q, k, v)
        return *results, *back(tuple(probes))

    found, expected = (jax.jit(partial(with_gradients, function))() for function in (ours, by_definition))
    for actual, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-4 * abs(wanted).max(), equal_nan=False)


@pytest.mark.parametrize(
    ("capability", "sizes"),
    [
        (9, SMALL | {"scoring": Scoring(0.1, window=100)}),
        (9, SMALL | {"scoring": Scoring(0.1), "kv_format": "fp8"}),
        (10, SMALL | {"scoring": Scoring(0.1, soft_cap=3.0), "kv_format": "int8", "page_size": 32}),
        (9, LATENT | {"heads": 2, "page_size": 64, "scoring": Scoring(0.05, window=48, chunked=True)}),
    ],
    ids=["window", "fp8", "int8 on Blackwell", "latent in chunks"],
)
def test_paged_attention_equals_the_reference_whatever_the_unused_places_hold(
    monkeypatch, interpret_as, capability, sizes
):
    interpret_as(capability)
    monkeypatch.setattr(query_blocks, "_LEAST_KEYS", 32)
    monkeypatch.setattr(query_blocks, "_PROGRAMS", 4)
    spec = bf16_call(**sizes)
    q, cache, *rest = sample_step(spec)
    for pages, length in zip(cache.page_table, cache.kv_lengths, strict=True):
        unused = np.arange(length, len(pages) * spec.page_size)
        for store in (store for store in cache[:2] if store is not None and store.dtype != np.int8):
            store[:, pages[unused // spec.page_size], unused % spec.page_size] = np.nan
    ours, expected = (
        jax.jit(partial(form, spec))(q, (), cache, *rest)[0] for form in (mosaic.attend, paged_reference.attend)
    )
    for actual, wanted in zip(ours, expected, strict=True):
        np.testing.assert_allclose(np.float32(actual), np.float32(wanted), atol=2e-2, equal_nan=False)


def test_ampere_decodes_every_fp8_number():
    numbers = np.delete(np.arange(256, dtype=np.uint8), [127, 255]).view(jnp.float8_e4m3fn)
    np.testing.assert_array_equal(mosaic._as_fp32(mosaic.Warpgroup(8), jnp.asarray(numbers)), np.float32(numbers))


@pytest.mark.parametrize(("kv_heads", "others"), [(8, 0), (8, 31), (1, 0)])
def test_a_sequence_of_32k_tokens_starts_128_programs(kv_heads, others):
    spec = bf16_call(heads=32, kv_heads=kv_heads, head_size=128, scoring=Scoring(0.1), page_size=16)
    lengths = jnp.array([32768] + [300] * others)
    table, starts = jnp.zeros((len(lengths), 8192), int), jnp.arange(len(lengths) + 1)
    cache = KVCache(jax.ShapeDtypeStruct((1, 4096, 16, 16, 128), spec.dtype), None, table, lengths, starts)
    _, seq, first, stop = query_blocks.QueryBlocks(spec, cache, len(lengths), 64).tasks.T
    keys = (stop - first)[seq == 0]
    assert keys.sum() == 32768
    assert np.count_nonzero(keys) * kv_heads >= 128


def chosen(sizes):
    return choose_backend(bf16_call(**sizes)).name


@pytest.mark.parametrize(
    ("card", "sizes", "name"),
    [
        ("h100", ROWS | {"head_size": 192, "value_size": 128}, "tokamax attention"),
        ("h100", PAGES | {"kv_format": "fp8"}, "Mosaic GPU paged attention"),
        ("24gb", ROWS | {"queries": 4096, "keys": 4096, "scoring": Scoring(0.1)}, "tokamax attention"),
        ("24gb", PAGES, "Mosaic GPU paged attention"),
        ("a100", PAGES | {"kv_format": "int8", "page_size": 32}, "Mosaic GPU paged attention"),
        ("b200", ROWS, "tokamax attention"),
        ("b200", PAGES, "Mosaic GPU paged attention"),
    ],
)
def test_the_first_choice_for_a_card_compiles(on_card, card, sizes, name):
    assert on_card(card, chosen, sizes) == name
