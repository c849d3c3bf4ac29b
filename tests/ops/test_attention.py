import jax
import jax.numpy as jnp
import numpy as np
import pytest

from elm.ops.attention import attend
from elm.ops.scoring import NO_WINDOW, Scoring

# Packed rows with padding at the right, and one row padded at the left.
SEGMENTS = np.array([np.repeat([1, 2, 3, 0], [140, 1, 50, 9]), np.repeat([0, 1], [30, 170])])
CASES = {
    "grouped": (6, 2, Scoring(0.25), NO_WINDOW),
    "one KV head, window, soft cap": (4, 1, Scoring(0.5, soft_cap=3.0), 37),
    "both ways": (2, 2, Scoring(0.25, causal=False), NO_WINDOW),
}


def by_definition(q, k, v, scoring, window):
    k, v = (x.repeat(q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * scoring.scale
    scores = scores if scoring.soft_cap is None else jnp.tanh(scores / scoring.soft_cap) * scoring.soft_cap
    distance = np.subtract.outer(np.arange(200), np.arange(200))
    seen = (
        (SEGMENTS[:, :, None] == SEGMENTS[:, None])
        & (abs(distance) < window)
        & (distance >= 0 if scoring.causal else True)
    )
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores, where=seen[:, None]), v)


def check(case, runtime):
    heads, kv_heads, scoring, window = CASES[case]
    random = np.random.default_rng(0)
    q, k, v, probe = (
        random.normal(size=(2, 200, n, 32)).astype(np.float32) for n in (heads, kv_heads, kv_heads, heads)
    )
    real = (SEGMENTS > 0)[..., None, None]

    def value_and_gradients(function):
        def run(q, k, v):
            mixed, back = jax.vjp(function, q, k, v)
            return mixed * real, *back(probe * real)

        return jax.jit(run)(q, k, v)

    ours = value_and_gradients(lambda *qkv: attend(*qkv, SEGMENTS, jnp.int32(window), scoring, runtime))
    for result, expected in zip(
        ours, value_and_gradients(lambda *qkv: by_definition(*qkv, scoring, window)), strict=True
    ):
        np.testing.assert_allclose(result, expected, atol=3e-5)


@pytest.mark.parametrize("case", CASES)
def test_cpu_kernel(kernel_form, runtime_on, case):
    check(case, runtime_on())


@pytest.mark.parametrize("attention", ["vanilla", "flash"])
@pytest.mark.parametrize("case", CASES)
def test_xla_forms(monkeypatch, runtime_on, case, attention):
    monkeypatch.setenv("ELM_KERNELS", "none")
    check(case, runtime_on(attention=attention))


@pytest.mark.parametrize("case", list(CASES)[:2])
def test_split_over_batch_sequence_and_heads(runtime_on, case):
    check(case, runtime_on(dp=2, sp=2, tp=2))
