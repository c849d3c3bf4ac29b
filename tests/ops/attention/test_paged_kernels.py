from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ref_ragged_paged_attention

from elm.layers.state import PAGED, KVState
from elm.ops.attention import backends, paged_reference, query_blocks, self_checks, tpu, triton
from elm.ops.attention.backends import choose_backend
from elm.ops.attention.kv_cache import KVCache
from elm.ops.attention.paged import attend_paged
from elm.ops.attention.self_checks import sample_step
from elm.ops.attention.spec import NO_WINDOW, CallSpec, Scoring
from elm.parallel.hardware import Hardware, assuming
from tests.lowering import lowered_for

SIZES = {"heads": 4, "kv_heads": 2, "head_size": 16, "page_size": 8}
SPEC = CallSpec(platform="gpu", dtype=np.dtype(np.float32), precision="default", scoring=Scoring(0.2), **SIZES)


def compiled(attend, spec):
    return jax.jit(lambda q, *rest: attend(spec, q, (), *rest)[0])


@pytest.mark.parametrize(
    "changes",
    [
        {"heads": 6, "head_size": 24, "scoring": Scoring(0.2, soft_cap=2.0, window=21)},
        {"heads": 2, "kv_format": "int8", "biased": True},
        {"scoring": Scoring(0.2, causal=False)},
        {"scoring": Scoring(0.2, window=48, chunked=True)},
    ],
    ids=str,
)
def test_the_triton_kernel_and_the_batched_loop_equal_the_reference(changes):
    inputs = sample_step(spec := replace(SPEC, **changes))
    expected = compiled(paged_reference.attend, spec)(*inputs)
    for form in (partial(triton.attend, interpret=True), partial(paged_reference.attend, batched=True)):
        jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), compiled(form, spec)(*inputs), expected)


@pytest.mark.parametrize(("reach", "passes"), [(1000, True), (900, False)])
def test_a_self_check_reads_the_far_end_of_the_pool(monkeypatch, reach, passes):
    def kernel(spec, q, new, cache, *rest):
        return paged_reference.attend(spec, q, new, cache._replace(page_table=cache.page_table % reach), *rest)

    monkeypatch.setattr(self_checks, "free_bytes", lambda: 2**30)
    assert self_checks.passes("test", kernel, replace(SPEC, pool_pages=(2, 1000))) == passes


@pytest.mark.parametrize(("window", "table_entries"), [(NO_WINDOW, 1000), (21, 40)])
def test_the_tpu_call_means_what_the_reference_does(window, table_entries, monkeypatch):
    """Pallas cannot interpret JAX's kernel, which reshapes a ref, so JAX's own reference for it stands in."""

    def stand_in(q, *tables, num_kv_pages_per_block, num_queries_per_block, **options):
        assert tables[2].size <= table_entries
        output = ref_ragged_paged_attention(q, *tables, **options)
        return np.pad(output, ((0, len(q) - len(output)), (0, 0), (0, 0)), constant_values=np.nan)

    monkeypatch.setattr("jax.experimental.pallas.ops.tpu.ragged_paged_attention.ragged_paged_attention", stand_in)
    monkeypatch.setattr(tpu, "_TABLE_ENTRIES", table_entries)
    spec = replace(SPEC, scoring=Scoring(0.1, soft_cap=3.0, window=window))
    q, *rest = jax.device_put(sample_step(spec))
    with jax.disable_jit():
        (actual, _), _ = tpu.attend_paged(spec, q, (), *rest)
    np.testing.assert_allclose(actual, compiled(paged_reference.attend, spec)(q, *rest)[0], atol=1e-5)


@pytest.mark.parametrize(
    ("platform", "kind", "attend", "changes"),
    [
        ("cuda", "NVIDIA H100", triton.attend, {"kv_format": "int8", "biased": True}),
        ("tpu", "TPU v5", tpu.attend_paged, {}),
    ],
)
def test_each_kernel_lowers_for_its_platform(platform, kind, attend, changes):
    sizes = {"heads": 8, "head_size": 128, "page_size": 16, "dtype": jnp.dtype(jnp.bfloat16)}
    spec = replace(SPEC, scoring=Scoring(0.1, soft_cap=30.0, window=5), **sizes, **changes)
    assert "custom_call" in lowered_for(platform, kind, compiled(attend, spec), *sample_step(spec))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size"),
    [(9, 3, 64), (15, 5, 64), (32, 8, 64), (14, 2, 64), (32, 32, 96), (40, 10, 128), (4, 1, 256)],
    ids=["SmolLM2-135M", "SmolLM2-360M", "Llama-3.2-1B", "Qwen2.5-0.5B", "Phi-3-mini", "Phi-4", "Gemma-3-1B"],
)
def test_small_models_lower_to_the_paged_kernel_of_a_tpu(runtime_on, monkeypatch, heads, kv_heads, size):
    monkeypatch.setattr(self_checks, "passes", lambda *_: True)
    with assuming(Hardware("tpu", 2**30)):
        runtime = runtime_on("bfloat16")
        pool, _ = KVState(PAGED, heads, kv_heads, size).arrays(2, 64, 16, runtime, None)
        q, k = (np.zeros((32, count, size), runtime.dtype) for count in (heads, kv_heads))
        tables = (np.zeros(shape, np.int32) for shape in ((4, 16), 4, 5))

        def attend(q, k, cache):
            return attend_paged(q, (k, k), cache, 1, Scoring(0.1), runtime, kv_heads=kv_heads)

        cache = KVCache(jax.ShapeDtypeStruct(pool.shape, pool.dtype), None, *tables)
        assert "ragged_paged_attention" in lowered_for("tpu", "TPU v5", attend, q, k, cache)


@pytest.mark.parametrize("seed", range(3))
def test_long_sequences_are_split_into_tasks_and_joined_again(monkeypatch, seed):
    monkeypatch.setattr(query_blocks, "_LEAST_KEYS", 16)
    window = (NO_WINDOW, 100, NO_WINDOW)[seed]
    spec = replace(SPEC, scoring=Scoring(0.2, window=window), heads=2, kv_heads=1)
    q, cache, *rest = sample_step(spec)
    lengths = np.random.default_rng(seed).integers(65, 150, 3)
    cache = cache._replace(kv_lengths=np.append(lengths, 0))
    tasks = query_blocks.QueryBlocks(spec, jax.device_put(cache), len(q), 64).tasks
    assert np.bincount(tasks[tasks[:, 3] > 0, 0]).max() > 1
    forms = partial(triton.attend, interpret=True), paged_reference.attend
    jax.tree.map(
        partial(np.testing.assert_allclose, atol=1e-5), *(compiled(form, spec)(q, cache, *rest) for form in forms)
    )


def test_a_kernel_that_cannot_run_gives_way_with_a_notice(monkeypatch, capsys):
    monkeypatch.setattr(backends, "compute_capability", lambda: 9)
    assert choose_backend(SPEC).name == "batched XLA paged attention"
    assert "paged attention kernel failed its self-check" in capsys.readouterr().err
