import jax
import jax.numpy as jnp
import numpy as np

from elm.config import ShardingConfig
from elm.ops.moe.cpu import tiled
from elm.ops.runtime import Runtime
from elm.parallel.mesh import Layout, build_mesh


def test_each_row_meets_its_own_expert(one_device):
    runtime = Runtime(Layout(build_mesh(ShardingConfig())), np.dtype(np.float32), np.dtype(np.float32))
    random, sizes = np.random.default_rng(0), np.array([19, 0, 1, 8])
    x, weights, dy = (random.normal(size=shape).astype(np.float32) for shape in ((33, 32), (4, 64, 32), (33, 64)))
    owner = np.pad(np.eye(4)[np.repeat(range(4), sizes)], ((0, 5), (0, 0)))

    @jax.jit
    def run(x, weights):
        y, back = jax.vjp(lambda x, weights: tiled(x, weights, jnp.asarray(sizes), runtime), x, weights)
        return y, *back(dy)

    y, dx, d_weights = run(x, weights)
    np.testing.assert_allclose(y, np.einsum("re,ri,eoi->ro", owner, x, weights), atol=1e-4)
    np.testing.assert_allclose(dx, np.einsum("re,ro,eoi->ri", owner, dy, weights), atol=1e-4)
    np.testing.assert_allclose(d_weights, np.einsum("re,ro,ri->eoi", owner, dy, x), atol=1e-4)
