from functools import partial

import jax
import numpy as np
import pytest

from elm.ops.matmul import pallas
from tests.ops.matmul.test_products import assert_near, exact, normal, stored
from tests.packed_weights import SCHEMES, random_packed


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


@pytest.mark.parametrize("scheme", ["int4", "fp8"])
def test_a_kernel_that_runs_passes_its_self_check(monkeypatch, scheme):
    monkeypatch.setattr(pallas, "fused_product", partial(pallas.fused_product, interpret=True))
    assert pallas._works.__wrapped__(
        random_packed(scheme, (1, 128), 128)[0].scheme, (384, 1024), np.dtype("float32"), "highest"
    )


@pytest.mark.parametrize("scheme", SCHEMES)
def test_zero_points_fp8_and_narrow_scales_in_interpret_mode(scheme):
    x, (weight, values) = normal(3, 512), random_packed(scheme, (128, 512), 32)
    assert pallas.fits_tiles(weight)
    assert_near(pallas.fused_product(x, weight, "highest", interpret=True), x @ values.T, 1e-5)
