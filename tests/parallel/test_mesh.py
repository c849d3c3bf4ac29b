import json
import math
import re

import numpy as np
import pytest

import elm
from elm.config import ShardingConfig
from elm.parallel.mesh import axis_sizes


def test_minus_one_takes_the_rest_in_any_order():
    sizes = axis_sizes(ShardingConfig(axis_names=("tp", "dp"), axis_dims=(2, -1)), 8)
    assert list(sizes.items())[:2] == [("tp", 2), ("dp", 4)]
    assert math.prod(sizes.values()) == 8


def test_sizes_that_do_not_fit_come_with_some_that_do():
    with pytest.raises(
        elm.ConfigError, match=re.escape("needs 8 devices, but there are 4. [1, -1, 1, 2, 1] would fit")
    ):
        axis_sizes(ShardingConfig(axis_dims=(1, 4, 1, 2, 1)), 4)
    random = np.random.default_rng(0)
    for _ in range(100):
        dims, count = random.integers(1, 5, 5).tolist(), int(random.integers(1, 65))
        if math.prod(dims) != count:
            with pytest.raises(elm.ConfigError) as refusal:
                axis_sizes(ShardingConfig(axis_dims=dims), count)
            offered = json.loads(re.search(r"(\[[^]]*\]) would fit", str(refusal.value))[1])
            assert math.prod(axis_sizes(ShardingConfig(axis_dims=offered), count).values()) == count
