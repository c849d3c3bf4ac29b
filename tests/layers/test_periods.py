import numpy as np
import pytest

from elm.layers.stack import find_sections


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [
        ("a" * 30, [(30, (1,))]),
        ("dddA" * 12, [(12, (3, 1))]),
        ("ddd" + "m" * 58, [(3, (1,)), (58, (1,))]),
        ("ssssF" * 3 + "ttttG" * 4, [(3, (4, 1)), (4, (4, 1))]),
        ("d" + "ab" * 5 + "c", [(1, (1,)), (5, (1, 1)), (1, (1,))]),
    ],
)
def test_a_pattern_becomes_its_periods(kinds, expected):
    assert [(section.repeats, section.counts) for section in find_sections(kinds)] == expected


@pytest.mark.parametrize("seed", range(20))
def test_every_layer_is_in_one_run_of_its_own_kind(seed):
    random = np.random.default_rng(seed)
    kinds = np.concatenate([np.tile(random.integers(3, size=random.integers(1, 6)), n) for n in (1, 4, 2)]).tolist()
    sections = find_sections(kinds)
    runs = [layers for section in sections for layers in section.layers_of_runs()]
    assert [layer for section in sections for layer in section.span] == list(range(len(kinds)))
    assert sorted(layer for layers in runs for layer in layers) == list(range(len(kinds)))
    assert all(len({kinds[layer] for layer in layers}) == 1 for layers in runs)
