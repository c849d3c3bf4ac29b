import jax
import numpy as np
import pytest

from elm.quant.packed import abstract_packed, pack, scheme_named
from elm.quant.sketch import pack_with_sketch, sketch_of, weighted_int4
from tests.quant.test_gptq import error_on, weight_and_inputs

SCHEME = scheme_named("int4", 32, "uint8")


def test_it_is_stored_like_plain_rounding_and_errs_less_on_other_inputs():
    weight, x = weight_and_inputs(150)
    packed = pack_with_sketch(weight, sketch_of(x[:256], 32), SCHEME)
    assert jax.eval_shape(lambda: packed) == abstract_packed(weight.shape, SCHEME)
    assert error_on(x[256:], packed, weight) < 0.7 * error_on(x[256:], pack(weight, SCHEME), weight)


def test_each_block_moves_as_least_squares_on_the_whole_hessian_says():
    """With no more tokens than directions, the sketch is exact: the inputs' moments plus a known diagonal."""
    x = weight_and_inputs(96)[1][:12].astype(float)
    sketch, power = sketch_of(x, 32), np.square(x).sum(0)
    floor = 0.5 * np.median(power)
    order = (32 * np.asarray(sketch.order)[:, None] + np.arange(32)).ravel()
    hessian = (x.T @ x + np.diag(floor + 0.1 * (power + floor)))[order][:, order]
    for block, start in ((1, 32), (2, 64)):
        expected = np.linalg.solve(hessian[start:, start:], hessian[start:, :start])[:32]
        found = sketch.shares[block].T @ np.hstack(sketch.directions[:block])
        np.testing.assert_allclose(found, expected, atol=0.01 * np.abs(expected).max())


def rounded(block, scales, zeros):
    return (np.round(block / scales + zeros).clip(0, 15) - zeros) * scales


@pytest.mark.parametrize("cost", [1e3, 1e4])
def test_a_costly_column_is_met_closely_though_its_weights_are_below_one_step(cost):
    block, costs = np.random.default_rng(0).normal(size=(64, 500)).astype("f4"), np.ones(64, "f4")
    block[5], costs[5] = 0.1 * block[5], cost
    scales, zeros = map(np.asarray, weighted_int4(block, costs))
    # In units of the variance of an even rounding error.
    errors = 12 * np.square((rounded(block, scales, zeros) - block) / scales).mean(1)
    assert errors[5] < 0.02 and errors.mean() < 1.5
    assert (16 * zeros == np.round(16 * zeros)).all()


@pytest.mark.parametrize("low, high", [(1, 1), (-1, -1), (0.9, 1), (-1, 0)])
def test_a_block_of_one_sign_is_kept(low, high):
    block = np.random.default_rng(0).uniform(low, high, (32, 50)).astype("f4")
    scales, zeros = map(np.asarray, weighted_int4(block, np.ones(32, "f4")))
    assert zeros.min() >= 0 and zeros.max() < 16
    np.testing.assert_allclose(rounded(block, scales, zeros), block, atol=0.08)


def test_the_scale_serves_the_costly_columns():
    random = np.random.default_rng(0)
    block, costs = random.normal(size=(32, 200)).astype("f4"), np.exp(2 * random.normal(size=32)).astype("f4")

    def error(scales, zeros):
        return (costs @ np.square(rounded(block, scales, zeros) - block)).sum()

    spanning = np.ptp(block, axis=0) / 15
    assert error(*weighted_int4(block, costs)) < 0.7 * error(spanning, np.round(-block.min(0) / spanning))


@pytest.mark.parametrize("strength", [0, 1e-20, 1e20])
def test_inputs_of_any_strength_and_empty_blocks_do_no_harm(strength):
    weight, x = weight_and_inputs(64)
    weight[0], weight[1, :32] = 0, 0
    packed = pack_with_sketch(weight, sketch_of(strength * x[:64], 32), SCHEME)
    assert np.linalg.norm(packed.dequantize() - weight) < 0.2 * np.linalg.norm(weight)
    assert not packed.dequantize()[0].any()
