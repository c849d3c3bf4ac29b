import jax
import numpy as np

from elm.ops.matmul import stored
from elm.quant.format import FORMATS
from elm.quant.packed import Scheme, pack


def test_blocks_of_rows_give_the_products_of_the_whole_weight(monkeypatch):
    monkeypatch.setattr("elm.ops.matmul.stored.BLOCK_VALUES", 100 * 32)
    random = np.random.default_rng(0)
    x, dy, values = (random.normal(size=shape).astype(np.float32) for shape in ((2, 3, 32), (2, 3, 601), (601, 32)))
    weight = pack(values, Scheme(FORMATS["nf4"], 32))
    whole = np.asarray(weight.dequantize())
    assert stored.is_large(weight)
    assert "601x32xf32" not in jax.jit(stored.packed_product, static_argnums=2).lower(x, weight, "default").as_text()
    np.testing.assert_allclose(stored.packed_product(x, weight, "default"), x @ whole.T, atol=1e-4)
    np.testing.assert_allclose(stored.packed_input_gradient(dy, weight, "default"), dy @ whole, atol=1e-4)
