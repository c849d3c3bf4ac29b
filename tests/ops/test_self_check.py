from functools import partial

import jax
import numpy as np
import pytest

from elm.ops.self_check import self_check


@pytest.mark.parametrize(("factor", "passes"), [(1.0001, True), (1.1, False), (np.nan, False)])
def test_values_are_compared_even_while_tracing(factor, passes):
    assert jax.jit(partial(self_check, "test", lambda x: x * factor, lambda x: x, (np.ones(3),), 1e-3))() == passes
