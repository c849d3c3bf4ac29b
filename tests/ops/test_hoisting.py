import jax
import jax.numpy as jnp
import numpy as np

from elm.ops.hoisting import hoisting_loop


def test_only_constant_indices_leave_the_loop_and_the_result_is_the_same():
    def run(loop, values, keys, weights):
        def body(layer, carry):
            total, moving, keys = carry
            return total[jnp.argsort(keys)] * jnp.exp(weights) + layer + jnp.cumsum(moving), moving + 1, keys

        return loop(0, 3, body, (values, keys, keys))

    random = np.random.default_rng(0)
    inputs = random.normal(size=5).astype(np.float32), random.permutation(5), random.normal(size=5).astype(np.float32)
    found, expected = (jax.jit(run, static_argnums=0)(loop, *inputs) for loop in (hoisting_loop, jax.lax.fori_loop))
    jax.tree.map(np.testing.assert_allclose, found, expected)
    inside = str(jax.make_jaxpr(run, static_argnums=0)(hoisting_loop, *inputs).eqns[-1])
    assert [name in inside for name in ("argsort", "cumsum", "exp")] == [False, True, True]
