import ml_dtypes
import numpy as np
import pytest

from elm.merging.methods import METHODS
from elm.merging.operands import Operands, largest


def run(name, base, models, **given):
    method = METHODS[name]
    each, shared = ({k: given.get(k, v) for k, v in part.items()} for part in (method.per_model, method.shared))
    return method.merge(Operands(base, models, [each] * len(models), shared, (0,)))


def normal(seed, shape=(600, 256), dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("count", [0, 1, 777, 100_000, 153_600])
def test_largest_agrees_with_a_stable_sort(dtype, count):
    values = normal(0, dtype=dtype)
    expected = np.sort(np.argsort(-np.abs(values.astype(np.float64)).ravel(), kind="stable")[:count])
    np.testing.assert_array_equal(np.flatnonzero(largest(values, count)), expected)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32])
@pytest.mark.parametrize(
    ("name", "epsilon"), [("dare_linear", 0), ("dare_ties", 0), ("della_linear", 0.3), ("della", 0.3)]
)
def test_random_pruning_keeps_by_rank_and_restores_the_l1_norm(name, epsilon, dtype):
    delta = normal(0, (20_000, 8), dtype)
    result = run(name, np.zeros_like(delta), [delta], weight=1, density=0.4, epsilon=epsilon).astype(np.float64)
    delta = delta.astype(np.float64)
    kept = np.take_along_axis(result != 0, np.argsort(np.abs(delta), axis=1, kind="stable"), axis=1)
    np.testing.assert_allclose(kept.mean(0), [0.4 - epsilon + 2 * epsilon * rank / 7 for rank in range(8)], atol=0.015)
    factor = np.abs(delta).sum() / np.abs(delta[result != 0]).sum()
    np.testing.assert_allclose(
        result[result != 0], factor * delta[result != 0], rtol=1e-5 if dtype is np.float32 else 0.01
    )


def test_ties_by_hand():
    a, b = np.array([4, -3, 2, 0.1], np.float32), np.array([2, 5, -0.1, -1], np.float32)
    assert run("ties", np.zeros(4, np.float32), [a, b], weight=0.5, density=0.75).tolist() == [3, 5, 2, -1]


def test_slerp_walks_the_arc():
    x, y = np.eye(2, dtype=np.float32)
    np.testing.assert_allclose(run("slerp", x, [y], t=1 / 3), [3**0.5 / 2, 0.5], rtol=1e-6)


@pytest.mark.parametrize("shape", [(5,), (4, 3), (2, 3, 4)])
@pytest.mark.parametrize("scale", [0, 1])
@pytest.mark.parametrize("name", METHODS)
def test_a_model_merged_with_itself_is_unchanged(name, scale, shape):
    method, model = METHODS[name], normal(0, shape) * np.float32(scale)
    base = None if method.base == "ordinary" else model.copy()
    result = run(name, base, [model.copy() for _ in range(method.most or 3)], weight=0.5, t=0.3, density=0.5)
    np.testing.assert_allclose(result, model, atol=1e-6)
