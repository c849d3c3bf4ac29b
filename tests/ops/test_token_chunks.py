import jax
import jax.numpy as jnp
import numpy as np
import pytest

from elm.ops.token_chunks import map_tokens, sum_tokens


def score(weight, hidden, targets):
    return jnp.take_along_axis(jax.nn.log_softmax(hidden @ weight), targets[..., None], -1)[..., 0]


@pytest.mark.parametrize("ways", [1, 2])
def test_chunks_give_the_values_and_gradients_of_the_whole(runtime_on, ways):
    layout, random = runtime_on(dp=ways).layout, np.random.default_rng(0)
    weight, hidden, probe = (random.normal(size=shape).astype(np.float32) for shape in [(8, 11), (2, 700, 8), (2, 700)])
    targets = random.integers(11, size=(2, 700))

    @jax.jit
    def both(chosen):
        pairs = [
            lambda w, h: (map_tokens(score, w, h, targets, chosen, layout) * probe).sum(),
            lambda w, h: (score(w, h, targets) * chosen * probe).sum(),
            lambda w, h: 3 * sum_tokens(score, w, h, targets, chosen, layout),
            lambda w, h: 3 * (score(w, h, targets) * chosen).sum(),
        ]
        results = [jax.value_and_grad(function, (0, 1))(weight, hidden) for function in pairs]
        return results[::2], results[1::2]

    for share in (0, 0.01, 0.6, 1):
        ours, expected = both(random.random((2, 700)) < share)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-3), ours, expected)
