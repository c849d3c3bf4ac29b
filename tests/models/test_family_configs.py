"""Values of `config.json` that the tiny configs do not have."""

import pytest

import elm
from elm.hub import Repository
from elm.models.description import describe_config


def described(folder, model_type, **config):
    return describe_config(Repository(str(folder)), {"model_type": model_type, **config})


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        ("bart", "tie_word_embeddings", False),
        ("deepseek_v3", "scoring_func", "softmax"),
        ("glm4_moe", "scoring_func", "softmax"),
        ("glm4_moe", "topk_method", "greedy"),
        ("glm4_moe_lite", "moe_layer_freq", 2),
        ("mistral4", "scoring_func", "sigmoid"),
        ("hunyuan_v1_dense", "use_qk_norm", False),
    ],
)
def test_a_setting_that_the_family_does_not_compute_is_refused(tmp_path, model_type, key, value):
    with pytest.raises(elm.CheckpointError, match=f"it sets {key} to"):
        described(tmp_path, model_type, **{key: value})
