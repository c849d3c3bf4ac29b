from statistics import NormalDist

import jax
import ml_dtypes
import numpy as np
import pytest

import elm
from elm.quant.format import NF4_LEVELS

BITS = {"int8": 8, "nf4": 4, "ternary": 2, "binary": 1}
NEWER_BITS = {"int4": 4.375, "fp8": 8.5, "mxfp4": 4.25}
WEIGHT = np.random.default_rng(0).normal(size=(32, 256)).astype(np.float32)
BLOCKS = WEIGHT.reshape(-1, 64)


def quantizer(dtype, **settings):
    return elm.Quantizer(elm.QuantizationConfig(dtype=dtype, **settings))


def rounded(dtype):
    return np.asarray(quantizer(dtype).quantize_array(WEIGHT).dequantize()).reshape(-1, 64)


def test_the_code_book_is_qloras_normal_quantiles():
    def side(count):
        return np.array([NormalDist().inv_cdf(p) for p in np.linspace(0.9677083, 0.5, count + 1)[:-1]])

    np.testing.assert_allclose(NF4_LEVELS, np.sort([*-side(7), 0, *side(8)]) / side(8)[0], atol=1e-6)


def test_formats_follow_their_definitions():
    step, mean = abs(BLOCKS).max(1, keepdims=True) / 127, abs(BLOCKS).mean(1, keepdims=True)
    np.testing.assert_allclose(rounded("int8"), np.round(BLOCKS / step) * step, rtol=1e-5)
    np.testing.assert_allclose(rounded("ternary"), np.round(BLOCKS / mean).clip(-1, 1) * mean, rtol=1e-5)
    np.testing.assert_allclose(rounded("binary"), np.sign(BLOCKS) * mean, rtol=1e-5)


def test_nf4_uses_its_code_book_and_beats_absmax_scaling():
    scales = np.asarray(quantizer("nf4").quantize_array(WEIGHT).scales).reshape(-1, 1)
    assert abs((rounded("nf4") / scales)[..., None] - NF4_LEVELS).min(-1).max() < 1e-6
    peak = abs(BLOCKS).max(1, keepdims=True)
    plain = np.array(NF4_LEVELS)[abs((BLOCKS / peak)[..., None] - NF4_LEVELS).argmin(-1)] * peak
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
    restored = quantizer(dtype, block_size=block_size).quantize_array(weight).dequantize()
    np.testing.assert_allclose(restored, weight, rtol=1e-5, strict=True)


@pytest.mark.parametrize("dtype", [*BITS, *NEWER_BITS])
def test_simulation_has_the_packed_values_and_a_straight_gradient(dtype):
    values, back = jax.vjp(lambda w: quantizer(dtype).quantize_array(w, simulate=True), WEIGHT)
    np.testing.assert_array_equal(values, rounded(dtype).reshape(WEIGHT.shape))
    np.testing.assert_array_equal(back(2 * WEIGHT)[0], 2 * WEIGHT)


def errors(values):
    return np.square(values - BLOCKS)


def nibbles(codes):
    return np.stack([codes & 15, codes >> 4], -1)


def test_int4_takes_the_nearest_step_and_beats_min_max_scaling():
    packed = jax.device_get(quantizer("int4").quantize_array(WEIGHT))
    scales, zeros = (np.float32(part).reshape(-1, 1) for part in (packed.scales, packed.zeros))
    codes = nibbles(packed.codes).reshape(-1, 64)
    np.testing.assert_array_equal(rounded("int4"), (codes - zeros) * scales)
    assert abs(codes - (BLOCKS / scales + zeros).clip(0, 15)).max() <= 0.5001
    step = np.ptp(BLOCKS, axis=1, keepdims=True) / 15
    zero = np.round(-BLOCKS.min(1, keepdims=True) / step)
    assert errors(rounded("int4")).sum() < errors(((np.round(BLOCKS / step) + zero).clip(0, 15) - zero) * step).sum()


def test_fp8_is_e4m3_and_beats_absmax_scaling():
    scales = np.asarray(quantizer("fp8").quantize_array(WEIGHT).scales).reshape(-1, 1)

    def with_scales(scales):
        return (BLOCKS / scales).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * scales

    np.testing.assert_allclose(rounded("fp8"), with_scales(scales), rtol=1e-6)
    assert errors(rounded("fp8")).sum() < 0.9 * errors(with_scales(abs(BLOCKS).max(1, keepdims=True) / 448)).sum()


def test_mxfp4_is_e2m1_with_e8m0_scales_and_no_block_is_worse_than_the_standards():
    packed, blocks = jax.device_get(quantizer("mxfp4").quantize_array(WEIGHT)), WEIGHT.reshape(-1, 32)
    scales = packed.scales.view(ml_dtypes.float8_e8m0fnu).astype(np.float32).reshape(-1, 1)
    levels = nibbles(packed.codes).view(ml_dtypes.float4_e2m1fn).astype(np.float32).reshape(-1, 32)

    def with_scales(scales):
        return (blocks / scales).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).astype(np.float32) * scales

    np.testing.assert_array_equal(levels * scales, with_scales(scales))
    np.testing.assert_array_equal(rounded("mxfp4").reshape(-1, 32), levels * scales)
    standard = 2 ** (np.floor(np.log2(abs(blocks).max(1, keepdims=True))) - 2)
    assert np.isin(scales / standard, (1, 2)).all()
    ours, theirs = (np.square(blocks * (each - blocks)).sum(1) for each in (levels * scales, with_scales(standard)))
    assert (ours <= theirs).all()
    assert ours.sum() < theirs.sum()


@pytest.mark.parametrize("dtype", NEWER_BITS)
def test_sizes_padding_and_extreme_rows(dtype):
    assert 8 * quantizer(dtype).quantize_array(WEIGHT).nbytes / WEIGHT.size == NEWER_BITS[dtype]
    rows = [np.zeros(45), np.full(45, 0.75), -abs(WEIGHT[0, :45]), 1e-25 * WEIGHT[1, :45], 1e30 * WEIGHT[2, :45]]
    weight = np.float32(rows)
    error = abs(quantizer(dtype).quantize_array(weight).dequantize() - weight)
    assert (error.max(1) <= 0.25 * abs(weight).max(1)).all()


def test_mxfp4_has_one_block_size():
    with pytest.raises(elm.ConfigError, match="must be 32 for mxfp4"):
        elm.load_config("model", "quantization=mxfp4", "quantization.block_size=64")
