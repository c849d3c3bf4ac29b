from functools import partial

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from elm.ops.matmul import pallas
from elm.ops.matmul.pallas import fused_product
from elm.ops.matmul.stored import with_fp32_scales
from elm.quant.imported import FP4
from elm.quant.packed import E8M0, Packed, Scheme
from tests.ops.matmul.test_products import assert_near, exact, normal, stored


@pytest.mark.parametrize("kind", ["int8", "nf4", "ternary", "binary"])
def test_the_kernel_in_interpret_mode(kind):
    x, weight = normal(2, 9, 2048), stored(kind, 256, 2048)
    assert pallas.fits_tiles(weight)
    product = jax.jit(partial(pallas.fused_product, precision="highest", interpret=True))(x, weight)
    assert_near(product, x @ exact(weight).T, 1e-5)


def test_a_kernel_that_cannot_run_gives_way_with_a_notice(capsys):
    x, weight = normal(3, 256), stored("int8", 128, 256)
    (product,) = pallas.matmul(jax.numpy.asarray(x), [weight], "highest")
    np.testing.assert_allclose(product, x @ exact(weight).T, atol=1e-4)
    assert "failed its self-check" in capsys.readouterr().err


def test_mxfp4_reaches_the_kernel_with_its_scales_widened():
    random = np.random.default_rng(0)
    codes, exponents = random.integers(16, size=(128, 256), dtype=np.uint8), random.integers(120, 130, (128, 8))
    weight = Packed(codes[:, ::2] | codes[:, 1::2] << 4, jnp.uint8(exponents), Scheme(FP4, 32, E8M0), 0)
    values = codes.view(ml_dtypes.float4_e2m1fn).astype(float) * 2.0 ** (exponents.repeat(32, 1) - 127)
    x = random.normal(size=(3, 256)).astype(np.float32)
    product = fused_product(x, with_fp32_scales(weight), "highest", interpret=True)
    np.testing.assert_allclose(product, x @ values.T, atol=1e-3)
