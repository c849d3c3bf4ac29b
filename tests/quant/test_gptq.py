import jax
import numpy as np
import pytest

from elm.quant import gptq
from elm.quant.format import FORMATS
from elm.quant.packed import abstract_packed, pack, scheme_named

DTYPES = ["int4", "nf4", "mxfp4", "int8", "fp8", "ternary", "binary"]


def weight_and_inputs(columns, seed=0):
    """The inputs are correlated, and differ widely in strength."""
    random = np.random.default_rng(seed)
    mixing = random.normal(size=(columns, columns)) / (1 + np.arange(columns))[:, None]
    x = random.normal(size=(4000, columns)) @ mixing * np.exp(random.normal(size=columns))
    return random.normal(size=(24, columns)).astype(np.float32), x.astype(np.float32)


def error_on(x, packed, weight):
    return np.square(x @ (packed.dequantize() - weight).T).sum()


def calibrated(weight, x, scheme, lost=0):
    drift = (lost + 0 * x).T @ x
    feedback = gptq.feedback_of(gptq.Moments(x.T @ x, drift, np.float32(len(x))), scheme.block_size)
    return gptq.pack_with_feedback(weight, feedback, scheme), feedback


@pytest.mark.parametrize("dtype", DTYPES)
def test_it_is_stored_like_plain_rounding_and_errs_less_on_other_inputs(dtype):
    weight, x = weight_and_inputs(150)
    scheme = scheme_named(dtype, 32, "uint8")
    packed, _ = calibrated(weight, x[:3000], scheme)
    assert jax.eval_shape(lambda: packed) == abstract_packed(weight.shape, scheme)
    assert error_on(x[3000:], packed, weight) < 0.6 * error_on(x[3000:], pack(weight, scheme), weight)


def test_the_codes_are_those_of_optimal_brain_quantization():
    """The paper's first form: round a column, move the rest by the inverse Hessian, and take that column out."""
    weight, x = weight_and_inputs(64)
    packed, feedback = calibrated(weight, x, scheme_named("int4", 32, "uint8"))
    hessian = x.T.astype(float) @ x
    hessian += 0.25 * np.median(np.diag(hessian)) * np.eye(64)
    inverse = np.linalg.inv(hessian + np.diag((0.05 + 1.5 * 64 / len(x)) * np.diag(hessian)))
    scales, zeros = (np.repeat(np.asarray(part, float), 32, axis=1) for part in (packed.scales, packed.zeros / 16))
    moved = weight.astype(float)
    for at in np.ravel(feedback.order):
        level = np.round(moved[:, at] / scales[:, at] + zeros[:, at]).clip(0, 15) - zeros[:, at]
        moved -= np.outer((moved[:, at] - level * scales[:, at]) / inverse[at, at], inverse[at])
        inverse -= np.outer(inverse[:, at], inverse[at]) / inverse[at, at]
    np.testing.assert_allclose(packed.dequantize(), moved, atol=1e-4)


def test_it_makes_up_for_half_of_the_inputs_drift():
    weight, wanted = weight_and_inputs(70)
    x = 0.8 * wanted + 0.1 * np.roll(wanted, 1, axis=1)
    packed, _ = calibrated(weight, x, scheme_named("int8", 32), wanted - x)
    before, after = (np.square(x @ each.T - wanted @ weight.T).sum() for each in (weight, packed.dequantize()))
    assert 0.25 * before < after < 0.4 * before


def test_the_drift_of_the_outputs_gives_the_same_weight_as_that_of_the_inputs():
    weight, wanted = weight_and_inputs(70)
    x, scheme = 0.8 * wanted + 0.1 * np.roll(wanted, 1, axis=1), scheme_named("int8", 32)
    moments = gptq.Moments(x.T @ x, weight @ (wanted - x).T @ x, np.float32(len(x)))
    packed = gptq.pack_with_feedback(weight, gptq.feedback_of(moments, 32), scheme)
    assert np.abs(packed.dequantize() - calibrated(weight, x, scheme, wanted - x)[0].dequantize()).mean() < 0.01


def test_a_row_is_rounded_alike_in_a_tall_matrix():
    weight, x = weight_and_inputs(64)
    scheme = scheme_named("int4", 32, "uint8")
    tall, short = (calibrated(rows, x, scheme)[0].dequantize() for rows in (np.tile(weight, (11, 1))[:-1], weight))
    assert np.mean(tall == np.tile(short, (11, 1))[:-1]) > 0.99


@pytest.mark.parametrize("tokens", [0, 3])
def test_few_inputs_or_none_do_no_harm(tokens):
    weight, x = weight_and_inputs(64)
    scheme = scheme_named("int4", 32, "uint8")
    ours, plain = calibrated(weight, x[:tokens], scheme)[0], pack(weight, scheme)
    assert error_on(x, ours, weight) < 1.3 * error_on(x, plain, weight)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_format_rounds_to_its_nearest_level(dtype):
    form = FORMATS[dtype]
    levels = np.asarray(form.decode(np.arange(len(form.levels or range(2**form.bits)), dtype=np.uint8)))
    levels = levels[np.isfinite(levels) & ((levels != -128) | (dtype != "int8"))]
    units = np.random.default_rng(0).uniform(-1.2, 1.2, 500).astype(np.float32) * levels.max()
    expected = levels[np.abs(units[:, None] - levels).argmin(1)]
    np.testing.assert_array_equal(form.decode(form.round(units)), expected)
