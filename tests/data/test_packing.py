import numpy as np
import pytest

from elm.data.batches import pack


@pytest.mark.parametrize("seed", range(20))
def test_each_example_is_placed_once_and_fits(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, (capacity := int(rng.integers(1, 100))) + 1, rng.integers(1, 200))
    indices, bounds = pack(lengths, capacity)
    assert sorted(indices) == list(range(len(lengths))) and (bounds[0], bounds[-1]) == (0, len(lengths))
    assert np.add.reduceat(lengths[indices], bounds[:-1]).max() <= capacity
    assert (np.diff(indices[bounds[:-1]]) > 0).all()


def test_rows_are_nearly_full():
    lengths = np.random.default_rng(0).lognormal(5.3, 0.3, 5000).astype(int)
    assert lengths.sum() / (len(pack(lengths, 1024)[1]) - 1) / 1024 > 0.98
