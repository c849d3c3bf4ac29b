from statistics import NormalDist

import jax
import numpy as np
import pytest

import elm
from elm.quant.formats.nf4 import LEVELS

BITS = {"int8": 8, "nf4": 4, "ternary": 2, "binary": 1}
WEIGHT = np.random.default_rng(0).normal(size=(32, 256)).astype(np.float32)
BLOCKS = WEIGHT.reshape(-1, 64)


def quantizer(dtype, block_size=64):
    return elm.Quantizer(elm.QuantizationConfig(dtype=dtype, block_size=block_size))


def rounded(dtype):
    return np.asarray(quantizer(dtype).quantize_array(WEIGHT).dequantize()).reshape(-1, 64)


def test_the_code_book_is_qloras_normal_quantiles():
    def side(count):
        return np.array([NormalDist().inv_cdf(p) for p in np.linspace(0.9677083, 0.5, count + 1)[:-1]])

    np.testing.assert_allclose(LEVELS, np.sort([*-side(7), 0, *side(8)]) / side(8)[0], atol=1e-6)


def test_formats_follow_their_definitions():
    step, mean = abs(BLOCKS).max(1, keepdims=True) / 127, abs(BLOCKS).mean(1, keepdims=True)
    np.testing.assert_allclose(rounded("int8"), np.round(BLOCKS / step) * step, rtol=1e-5)
    np.testing.assert_allclose(rounded("ternary"), np.round(BLOCKS / mean).clip(-1, 1) * mean, rtol=1e-5)
    np.testing.assert_allclose(rounded("binary"), np.sign(BLOCKS) * mean, rtol=1e-5)


def test_nf4_uses_its_code_book_and_beats_absmax_scaling():
    scales = np.asarray(quantizer("nf4").quantize_array(WEIGHT).scales).reshape(-1, 1)
    assert abs((rounded("nf4") / scales)[..., None] - LEVELS).min(-1).max() < 1e-6
    peak = abs(BLOCKS).max(1, keepdims=True)
    plain = np.array(LEVELS)[abs((BLOCKS / peak)[..., None] - LEVELS).argmin(-1)] * peak
    assert np.square(rounded("nf4") - BLOCKS).sum() < np.square(plain - BLOCKS).sum()


@pytest.mark.parametrize("dtype", BITS)
def test_codes_are_really_packed(dtype):
    packed = quantizer(dtype).quantize_array(WEIGHT)
    assert 8 * (packed.codes.nbytes + packed.scales.nbytes) / WEIGHT.size == BITS[dtype] + 0.5


@pytest.mark.parametrize("dtype", BITS)
@pytest.mark.parametrize(("shape", "block_size"), [((65, 3), 64), ((2, 3, 45), 7)])
def test_any_shape_is_padded_and_restored(dtype, shape, block_size):
    # One magnitude, which every format holds exactly, unless padding leaks into a scale.
    weight = np.random.default_rng(0).choice(np.float32([-0.5, 0.5]), shape)
    weight[0] = 0
    restored = quantizer(dtype, block_size).quantize_array(weight).dequantize()
    np.testing.assert_allclose(restored, weight, rtol=1e-5, strict=True)


@pytest.mark.parametrize("dtype", BITS)
def test_simulation_has_the_packed_values_and_a_straight_gradient(dtype):
    values, back = jax.vjp(lambda w: quantizer(dtype).quantize_array(w, simulate=True), WEIGHT)
    np.testing.assert_array_equal(values, rounded(dtype).reshape(WEIGHT.shape))
    np.testing.assert_array_equal(back(2 * WEIGHT)[0], 2 * WEIGHT)
