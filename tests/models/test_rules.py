import numpy as np
import pytest

from elm.models.rules import Rule, Split, Squeeze, Stack, Transpose

FUSED = np.arange(3 * 6 * 8).reshape(3, 6, 8)
CASES = [
    (FUSED[0], (Transpose(),), FUSED[0].T),
    (FUSED[:, :1], (Squeeze(1),), FUSED[:, 0]),
    (FUSED, (Stack(), Split(1, 2)), FUSED[2, 3:]),
    (FUSED, (Stack(), Transpose(), Split(1, 2, interleaved=True)), FUSED[2, :, 1::2].T),
]


@pytest.mark.parametrize(("stored", "transforms", "held"), CASES)
def test_any_part_is_read_from_its_place_and_written_back_to_it(stored, transforms, held):
    rule, random = Rule(transforms).for_expert(2, 3), np.random.default_rng(0)
    for _ in range(20):
        part = tuple(slice(*sorted(random.choice(size + 1, 2, replace=False).tolist())) for size in held.shape)
        shape, index = rule.locate(held.shape, part)
        assert shape == stored.shape
        np.testing.assert_array_equal(rule.load(stored[index]), held[part])
        np.testing.assert_array_equal(rule.store(held[part]), stored[index])
