from functools import partial

import jax
import numpy as np
import pytest

from elm.ops.matmul import pallas
from elm.ops.matmul.stored import Indexed
from tests.ops.matmul.test_products import assert_near, exact, normal, stored
from tests.packed_weights import SCHEMES, random_packed


@pytest.mark.parametrize(
    ("platform", "kind"), [("gpu", "int8"), ("gpu", "nf4"), ("gpu", "ternary"), ("gpu", "binary"), ("tpu", "nf4")]
)
def test_the_kernel_in_interpret_mode(platform, kind):
    x, weight = normal(2, 9, 2048), stored(kind, 256, 2048)
    assert pallas.fits_tiles(weight)
    product = jax.jit(partial(pallas.fused_product, platform, precision="highest", interpret=True))(x, weight)
    assert_near(product, x @ exact(weight).T, 1e-5)


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_it_reads_one_layer_of_a_stack(platform):
    # 17 tiles, which no number of splits divides.
    x, (stack, values) = normal(3, 17 * 256), random_packed("fitted-int4", (3, 128, 17 * 256), 64)
    product = pallas.fused_product(platform, x, Indexed(stack, np.int32(1)), "highest", interpret=True)
    assert_near(product, x @ values[1].T, 1e-5)


def test_a_kernel_that_cannot_run_gives_way_with_a_notice(capsys):
    x, weight = normal(3, 256), stored("int8", 128, 256)
    (product,) = pallas.matmul(jax.numpy.asarray(x), [weight], "highest", "gpu")
    np.testing.assert_allclose(product, x @ exact(weight).T, atol=1e-4)
    assert "failed its self-check" in capsys.readouterr().err


@pytest.mark.parametrize(("platform", "kind"), [("gpu", "int4"), ("gpu", "mxfp4"), ("tpu", "fp8")])
def test_a_kernel_that_runs_passes_its_self_check(monkeypatch, platform, kind):
    monkeypatch.setattr(pallas, "fused_product", partial(pallas.fused_product, interpret=True))
    scheme = random_packed(kind, (1, 128), 32)[0].scheme
    assert pallas._works.__wrapped__(platform, scheme, (384, 1024), 16, np.dtype("float32"), "highest")


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_zero_points_fp8_and_narrow_scales_in_interpret_mode(platform, scheme):
    x, (weight, values) = normal(3, 512), random_packed(scheme, (128, 512), 32)
    assert pallas.fits_tiles(weight)
    assert_near(pallas.fused_product(platform, x, weight, "highest", interpret=True), x @ values.T, 1e-5)
