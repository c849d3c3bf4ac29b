"""Each form against NumPy, a token at a time."""

import jax
import numpy as np
import pytest

from elm.ops import multi_lora
from elm.ops.matmul.stored import Indexed
from elm.ops.multi_lora import JoinedFactors

RANKS = (0, 3, 0, 21, 8, 1)


def case(tokens, inputs, outputs, dtype=np.float32):
    random = np.random.default_rng(tokens)
    a, b = (random.normal(size=(2, sum(RANKS), size)).astype(dtype) for size in (inputs, outputs))
    x = random.normal(size=(tokens, inputs)).astype(np.float32)
    ids = random.choice(len(RANKS), tokens, p=[0.1, 0.1, 0.1, 0.5, 0.1, 0.1]).astype(np.int32)
    own_a, own_b = (np.split(half[1].astype(float), np.cumsum(RANKS)) for half in (a, b))
    expected = np.array([own_a[at] @ row @ own_b[at] for row, at in zip(x, ids, strict=True)])
    return x, ids, a, b, expected


def joined(a, b):
    return JoinedFactors(Indexed(a, np.int32(1)), Indexed(b, np.int32(1)), RANKS)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("sizes", [(1, 64, 32), (87, 37, 1043)])
def test_the_kernel_adds_each_tokens_adapter(kernel_form, sizes, dtype):
    x, ids, a, b, expected = case(*sizes, jax.numpy.dtype(dtype))
    y = np.random.default_rng(0).normal(size=expected.shape).astype(np.float32)
    assert expected.any()
    np.testing.assert_allclose(multi_lora.add_on_cpu(y, x, ids, joined(a, b)), y + expected, atol=2e-4)


@pytest.mark.parametrize("tokens", [5, 87])
@pytest.mark.parametrize("form", [multi_lora.masked, multi_lora.tiled])
def test_the_xla_forms_give_each_tokens_adapter(form, tokens):
    x, ids, a, b, expected = case(tokens, 24, 40)
    change = jax.jit(lambda x, ids, a, b: form(x, ids, joined(a, b), "highest"))(x, ids, a, b)
    np.testing.assert_allclose(change, expected, atol=2e-4)


@pytest.mark.parametrize("tokens", [8, 2048])
def test_many_adapters_cost_far_less_than_all_their_rows(tokens):
    ranks, width = (0, *[64] * 64), 4096
    form, half = multi_lora.cheaper_form(tokens, ranks), jax.ShapeDtypeStruct((2, sum(ranks), width), np.float32)

    def run(x, ids, a, b):
        return form(x, ids, joined(a, b)._replace(ranks=ranks), "default")

    x, ids = jax.ShapeDtypeStruct((tokens, width), np.float32), np.zeros(tokens, np.int32)
    flops = jax.jit(run).lower(x, ids, half, half).cost_analysis()["flops"]
    assert flops < 3 * (4 * tokens * 64 * width)
