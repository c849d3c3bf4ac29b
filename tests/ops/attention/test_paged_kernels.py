from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ref_ragged_paged_attention

from elm.ops.attention import paged_reference, self_checks, tpu, triton
from elm.ops.attention.backends import choose_backend
from elm.ops.attention.self_checks import sample_step
from elm.ops.attention.spec import NO_WINDOW, CallSpec, Scoring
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
    for form in (partial(triton.attend_paged, interpret=True), partial(paged_reference.attend, batched=True)):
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
    ("platform", "kind", "module", "changes"),
    [("cuda", "NVIDIA H100", triton, {"kv_format": "int8", "biased": True}), ("tpu", "TPU v5", tpu, {})],
)
def test_each_kernel_lowers_for_its_platform(platform, kind, module, changes):
    sizes = {"heads": 8, "head_size": 128, "page_size": 16, "dtype": jnp.dtype(jnp.bfloat16)}
    spec = replace(SPEC, scoring=Scoring(0.1, soft_cap=30.0, window=5), **sizes, **changes)
    assert "custom_call" in lowered_for(platform, kind, compiled(module.attend_paged, spec), *sample_step(spec))


def test_a_kernel_that_cannot_run_gives_way_with_a_notice(capsys):
    assert choose_backend(SPEC).name == "batched XLA paged attention"
    assert "paged attention kernel failed its self-check" in capsys.readouterr().err
