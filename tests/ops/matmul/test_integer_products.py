"""Products with activations rounded to int8, beside NumPy."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from elm.ops.matmul import cpu
from elm.ops.matmul.stored import Indexed
from elm.quant.format import NF4_LEVELS
from elm.quant.packed import pack, scheme_named
from tests.ops.matmul.test_products import assert_near, exact, normal, stored
from tests.packed_weights import SCHEMES, random_packed

# Rows that end inside a vector, a block and a tile, and both sizes of group.
SHAPES = [(101, 352, 32), (50, 576, 64), (3, 320, 128), (1, 32, 64)]


def input_and_rounded(tokens, columns, group):
    """No value lies near the middle of two steps, where the last bit of a division would decide."""
    groups = normal(tokens, columns // group, group)
    scales = np.abs(groups).max(-1, keepdims=True) / 127
    steps = np.round(groups / scales)
    x = (steps + 0.9 * (groups / scales - steps)) * scales
    return x.reshape(tokens, -1), (steps * scales.astype(float)).reshape(tokens, -1)


def weight_and_values(kind, shape, block):
    if kind in SCHEMES:
        return random_packed(kind, shape, block)
    weight = pack(normal(*shape), scheme_named(kind, block))
    if kind != "nf4":
        return weight, exact(weight)
    levels = np.round(np.array(NF4_LEVELS) * 127) / 127
    codes = np.stack([weight.codes & 15, weight.codes >> 4], -1).reshape(*weight.scales.shape, -1)
    return weight, (levels[codes] * np.asarray(weight.scales)[..., None]).reshape(*shape[:-1], -1)[..., : shape[-1]]


@pytest.mark.parametrize("kind", [*sorted(SCHEMES.keys() - {"fp8"}), "nf4", "ternary", "binary"])
def test_only_the_rounding_differs_from_the_exact_product(kernel_form, kind):
    for rows, columns, block in SHAPES:
        stack, values = weight_and_values(kind, (2, rows, columns), block)
        group = 32 if columns % 64 or block % 64 else 64
        inputs, rounded = zip(*(input_and_rounded(tokens, columns, group) for tokens in (1, 5, 9, 83)), strict=True)
        multiply = jax.jit(lambda xs, weight: [cpu.matmul(x, [weight, weight], False, True) for x in xs])
        for x, products in zip(rounded, multiply(inputs, Indexed(stack, np.int32(1))), strict=True):
            for y in products:
                assert_near(y, x @ values[1].T, 2e-5)


@pytest.mark.parametrize(("kind", "most"), [("int4", 83), ("nf4", 83), ("int8", 83), ("bfloat16", 8)])
def test_a_token_has_the_same_bits_whatever_tokens_go_with_it(kernel_form, kind, most):
    weight, x = stored(kind, 100, 576), normal(most, 576)
    alone = np.concatenate([cpu.matmul(token[None], [weight], True, True)[0] for token in x])
    for count in (3, 7, most // 5, most):
        np.testing.assert_array_equal(cpu.matmul(x[:count], [weight], True, True)[0], alone[:count])


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize("kind", ["int4", "int8"])
def test_the_largest_codes_and_activations_do_not_overflow(kernel_form, kind, tokens):
    weight = pack(np.ones((4, 128), np.float32), scheme_named(kind, 64))
    for code in (0x00, 0x7F, 0x80, 0xFF):
        extreme = jax.tree.map(
            lambda part, code=code: np.full_like(part, code) if part.dtype == np.uint8 else part, weight
        )
        for sign in (1, -1):
            x = np.full((tokens, 128), sign, np.float32)
            np.testing.assert_allclose(cpu.matmul(x, [extreme], False, True)[0], x @ exact(extreme).T, 1e-5, 1e-4)


@pytest.mark.parametrize("tokens", [3, 20])
def test_a_nan_reaches_its_token_alone_and_zeros_stay_zeros(tokens):
    x = normal(tokens, 128)
    x[0, 70], x[1] = np.nan, 0
    y = np.asarray(cpu.matmul(x, [pack(normal(8, 128), scheme_named("int4", 64))], False, True)[0])
    assert np.isnan(y[0]).all() and not y[1].any() and np.isfinite(y[2:]).all()


@pytest.mark.parametrize(("kind", "columns", "block"), [("fp8", 64, 64), ("int4", 45, 64), ("int4", 64, 16)])
def test_other_weights_keep_exact_activations(kind, columns, block):
    weight, values = random_packed(kind, (8, columns), block)
    x = normal(2, columns)
    assert_near(cpu.matmul(x, [weight], False, True)[0], x @ values.T, 1e-5)


@pytest.mark.parametrize(("part", "dtype"), [("scales", "int8"), ("zeros", "float16")])
def test_scales_and_zero_points_of_other_types_are_refused(part, dtype):
    weight, _ = random_packed("int4", (8, 64), 64)
    weight = replace(weight, **{part: getattr(weight, part).astype(dtype)})
    with pytest.raises(Exception, match=f"{part} has the wrong type"):
        jax.block_until_ready(cpu.matmul(normal(1, 64), [weight], False, True))
