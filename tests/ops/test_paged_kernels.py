from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ref_ragged_paged_attention

from elm.ops.paged_attention import paged_reference
from elm.ops.paged_gpu import paged_gpu
from elm.ops.paged_kernels import choose_kernel, trial_step
from elm.ops.paged_tpu import paged_tpu
from elm.ops.scoring import NO_WINDOW, Scoring
from elm.ops.trial import passes_trial


def compiled(attend, scoring):
    return jax.jit(partial(attend, scoring=scoring, precision="default"))


@pytest.mark.parametrize(
    ("heads", "size", "int8", "window", "cap"), [(6, 24, False, 21, 2.0), (2, 16, True, NO_WINDOW, None)]
)
def test_the_gpu_kernel_equals_the_reference(heads, size, int8, window, cap):
    inputs, scoring = (*trial_step(heads, np.float32, (8, 4, size), int8), 1, window), Scoring(0.2, soft_cap=cap)
    actual = compiled(partial(paged_gpu, interpret=True), scoring)(*inputs)
    np.testing.assert_allclose(actual, compiled(paged_reference, scoring)(*inputs), atol=1e-5)


@pytest.mark.parametrize("window", [NO_WINDOW, 21])
def test_the_tpu_call_means_what_the_reference_does(window, monkeypatch):
    """Pallas cannot interpret JAX's kernel, which reshapes a ref, so JAX's own reference for it stands in."""

    def stand_in(q, *tables, sm_scale, soft_cap, **_):
        mixed = ref_ragged_paged_attention(q, *tables, sm_scale=sm_scale, soft_cap=soft_cap)
        return np.pad(mixed, ((0, len(q) - len(mixed)), (0, 0), (0, 0)), constant_values=np.nan)

    monkeypatch.setattr("elm.ops.paged_tpu.ragged_paged_attention", stand_in)
    monkeypatch.setattr("jax.lax.cond", lambda chosen, first, second: first() if chosen else second())
    inputs = *jax.device_put(trial_step(4, np.float32, (8, 4, 16), False)), 1, window
    scoring = Scoring(0.1, soft_cap=3.0)
    actual = paged_tpu(*inputs, scoring, "default", paged_reference)
    np.testing.assert_allclose(actual, compiled(paged_reference, scoring)(*inputs), atol=1e-5)


@pytest.mark.parametrize(
    ("platform", "kind", "attend", "int8"),
    [("cuda", "NVIDIA H100", paged_gpu, True), ("tpu", "TPU v5", partial(paged_tpu, reference=paged_reference), False)],
)
def test_each_kernel_lowers_for_its_platform(platform, kind, attend, int8):
    inputs = *trial_step(8, jnp.bfloat16, (16, 4, 128), int8), 1, 5
    mesh = jax.sharding.AbstractMesh((), (), abstract_device=jax.sharding.AbstractDevice(kind, 1, platform))
    with jax.sharding.use_abstract_mesh(mesh):
        lowered = compiled(attend, Scoring(0.1, soft_cap=30.0)).trace(*inputs).lower(lowering_platforms=(platform,))
    assert "custom_call" in lowered.as_text()


def test_a_kernel_that_cannot_run_gives_way_with_a_notice(capsys):
    q, cache = trial_step(2, np.float32, (8, 2, 16), False)
    assert choose_kernel("gpu", paged_reference, q, cache, Scoring(1.0), "default") is paged_reference
    assert "paged attention kernel failed its trial" in capsys.readouterr().err


@pytest.mark.parametrize(("factor", "passes"), [(1.0001, True), (1.1, False), (np.nan, False)])
def test_a_trial_compares_values_even_while_tracing(factor, passes):
    trial = partial(passes_trial, "test", lambda x: x * factor, lambda x: x, (np.ones(3),), 1e-3)
    assert jax.jit(trial)() == passes
