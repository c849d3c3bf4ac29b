"""The TPU's kernel, and the choice of a product. tests/gpu has the GPU's kernel."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from elm.ops.matmul import accelerator, tpu
from elm.ops.matmul.stored import Indexed
from elm.parallel.hardware import Hardware, assuming
from tests.lowering import lowered_for
from tests.ops.matmul.test_products import assert_near, exact, normal, stored
from tests.packed_weights import SCHEMES, random_packed


@pytest.mark.parametrize("kind", ["nf4", "ternary"])
def test_the_tpu_kernel_in_interpret_mode_and_lowered(kind):
    x, weight = normal(32, 2048), stored(kind, 256, 2048)
    assert tpu.supports(weight)
    product = partial(tpu.product, precision="highest")
    assert_near(jax.jit(partial(product, interpret=True))(x, weight), x @ exact(weight).T, 1e-5)
    assert "tpu_custom_call" in lowered_for("tpu", "TPU v5", product, x, weight)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_zero_points_fp8_and_narrow_scales_in_a_layer_of_a_stack(scheme):
    x, (stack, values) = normal(16, 512), random_packed(scheme, (2, 128, 512), 32)
    assert_near(tpu.product(x, Indexed(stack, np.int32(1)), "highest", interpret=True), x @ values[1].T, 1e-5)


@pytest.mark.parametrize("runs", [True, False])
def test_a_kernel_is_used_only_if_it_passes_its_self_check(monkeypatch, capsys, runtime_on, runs):
    monkeypatch.setattr(tpu, "product", partial(tpu.product, interpret=runs))
    accelerator._works.cache_clear()
    x, weight = normal(3, 256), stored("int8", 128, 256)
    with assuming(Hardware("tpu", 2**30)):
        (product,) = accelerator.matmul(jnp.asarray(x), [weight], runtime_on())
    np.testing.assert_allclose(product, x @ exact(weight).T, atol=1e-4)
    assert ("failed its self-check" in capsys.readouterr().err) != runs


@pytest.mark.parametrize("block_size", [128, 256], ids=["blocks", "whole rows"])
def test_the_inputs_of_fp8_weights_are_rounded_unless_they_are_to_be_exact(runtime_on, block_size):
    x, (weight, values) = normal(5, 256), random_packed("fp8", (64, 256), block_size)
    blocks = x.reshape(5, -1, block_size)
    scales = np.abs(blocks).max(-1, keepdims=True) / 448
    rounded = ((blocks / scales).astype(ml_dtypes.float8_e4m3fn).astype(float) * scales).reshape(x.shape)
    for rounds, inputs in ((True, rounded), (False, x)):
        with assuming(Hardware("gpu", 2**30)):
            (product,) = accelerator.matmul(jnp.asarray(x), [weight], replace(runtime_on(), fp8_activations=rounds))
        assert_near(product, inputs @ values.T, 1e-5)
