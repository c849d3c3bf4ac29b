import jax
import jax.numpy as jnp
import numpy as np
import pytest

from elm.ops.attention.sequences import attend
from elm.ops.attention.spec import Scoring

# Packed rows with padding at the right, and one row padded at the left.
SEGMENTS = np.array([np.repeat([1, 2, 3, 0], [140, 1, 50, 9]), np.repeat([0, 1], [30, 170])])
# Heads, KV heads, the size of a value, the scoring, and whether there are sinks.
CASES = {
    "grouped, with narrow values": (6, 2, 24, Scoring(0.25), False),
    "one KV head, window, soft cap, sinks": (4, 1, 32, Scoring(0.5, soft_cap=3.0, window=37), True),
    "both ways": (2, 2, 32, Scoring(0.25, causal=False), False),
}


def by_definition(q, k, v, sinks, scoring):
    k, v = (x.repeat(q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * scoring.scale
    scores = scores if scoring.soft_cap is None else jnp.tanh(scores / scoring.soft_cap) * scoring.soft_cap
    distance = np.subtract.outer(np.arange(200), np.arange(200))
    seen = (
        (SEGMENTS[:, :, None] == SEGMENTS[:, None])
        & (abs(distance) < scoring.window)
        & (distance >= 0 if scoring.causal else True)
    )
    sink = jnp.broadcast_to(-jnp.inf if sinks is None else sinks[:, None, None], (*scores.shape[:3], 1))
    weights = jax.nn.softmax(jnp.concatenate([jnp.where(seen[:, None], scores, -jnp.inf), sink], axis=-1))
    return jnp.einsum("bhqk,bkhd->bqhd", weights[..., :-1], v)


def check(case, runtime):
    heads, kv_heads, value_size, scoring, has_sinks = CASES[case]
    random = np.random.default_rng(0)
    sizes = (heads, 32), (kv_heads, 32), (kv_heads, value_size), (heads, value_size)
    q, k, v, probe = (random.normal(size=(2, 200, *size)).astype(np.float32) for size in sizes)
    sinks = np.arange(heads, dtype=np.float32) if has_sinks else None
    real = (SEGMENTS > 0)[..., None, None]

    def value_and_gradients(function):
        def run(*inputs):
            output, back = jax.vjp(function, *inputs)
            return output * real, *back(probe * real)

        return jax.tree.leaves(jax.jit(run)(q, k, v, sinks))

    ours = value_and_gradients(lambda q, k, v, sinks: attend(q, k, v, SEGMENTS, scoring, runtime, sinks=sinks))
    for result, expected in zip(ours, value_and_gradients(lambda *x: by_definition(*x, scoring)), strict=True):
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
