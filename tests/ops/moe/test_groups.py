import numpy as np
import pytest

from elm.ops.moe.groups import Tiling, sort_by_expert


@pytest.mark.parametrize("tokens", [9, 1100])
def test_each_choice_gets_the_next_row_of_its_experts_group(tokens):
    choices, tiling = np.random.default_rng(0).integers(-1, 6, (tokens, 2)), Tiling(4, 5, 2 * tokens)
    (row_of_choice, choice_of_row), sizes = sort_by_expert(choices, tiling)
    groups = [np.flatnonzero(choices == expert) for expert in range(5)]
    expected = np.concatenate([np.pad(group, (0, -len(group) % 4), constant_values=2 * tokens) for group in groups])
    assert sizes.tolist() == list(map(len, groups))
    np.testing.assert_array_equal(
        choice_of_row, np.pad(expected, (0, len(choice_of_row) - len(expected)), constant_values=2 * tokens)
    )
    found = np.append(choice_of_row, -1).take(row_of_choice, mode="clip")
    np.testing.assert_array_equal(
        found, np.where((choices >= 0) & (choices < 5), np.arange(2 * tokens).reshape(-1, 2), -1)
    )
