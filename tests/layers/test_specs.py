from dataclasses import replace

import numpy as np
import pytest

from elm.errors import CheckpointError
from elm.layers.architecture import Architecture, LayerKind
from elm.ops.rope import LinearRope, Rope

SIZES = {"vocab_size": 32, "hidden_size": 32, "mlp_size": 32, "heads": 4, "kv_heads": 2, "head_size": 8}
PLAIN = Architecture(
    **SIZES, layers=(LayerKind(),), max_positions=8, norm_eps=1e-6, activation="silu", tied_head=True, init_std=0.02
)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kv_heads": 0}, "0 KV heads"),
        ({"layers": (LayerKind(window=-1),)}, "window is -1"),
        ({"layers": (LayerKind(Rope(16, 1e4)),)}, "16 features, but a head has 8"),
        ({"layers": (LayerKind(sparse=True),)}, "no experts"),
    ],
)
def test_an_impossible_layer_is_refused(changes, message):
    with pytest.raises(CheckpointError, match=message):
        replace(PLAIN, **changes).spec()


@pytest.mark.parametrize(("theta", "factor"), [(0, 2), (-5.0, 2), (1e4, 0)])
def test_a_rope_that_would_give_nan_is_refused(theta, factor):
    with pytest.raises(CheckpointError, match="above 0"):
        LinearRope(8, theta, factor)


def test_a_soft_cap_of_0_leaves_the_scores_as_they_are():
    scoring = replace(PLAIN.spec().blocks[0].mixer, soft_cap=0.0, scale=0.5).scoring
    np.testing.assert_array_equal(scoring(np.array([0.0, 6.0])), [0, 3])
