"""Values of `config.json` that the tiny configs do not have."""

from copy import deepcopy

import pytest
import transformers

import elm
from elm.formats.checkpoint import open_checkpoint
from elm.models.family import wrappers
from elm.tasks import describe


def described(folder, model_type, **config):
    return describe(open_checkpoint(str(folder)).with_config({"model_type": model_type, **config}))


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


@pytest.mark.parametrize(
    ("model_type", "config", "message"),
    [
        ("roberta", {"pad_token_id": None}, "no value for pad_token_id"),
        ("nemotron", {}, "no value for num_key_value_heads"),
        ("lfm2_moe", {}, "no value for layer_types"),
        ("deepseek_v2", {}, "no value for num_experts_per_tok"),
        ("gemma4_text", {"enable_moe_block": True}, "no value for num_experts"),
        ("hunyuan_v1_dense", {"rope_scaling": {"type": "dynamic", "alpha": 9.0, "factor": 1.0}}, "for head_dim"),
        ("muse_glimmer_text", {"num_hidden_layers": 2, "layer_rope_theta": [0]}, "1 entries for 2 layers"),
        ("vit", {"image_size": [224, 112]}, "image_size is .* only squares"),
    ],
)
def test_a_missing_or_misshapen_value_is_named(tmp_path, model_type, config, message):
    with pytest.raises(elm.CheckpointError, match=message):
        described(tmp_path, model_type, **config)


def test_vit_reads_sizes_that_are_pairs(tmp_path):
    config = {"architectures": ["ViTForImageClassification"]}
    pairs = described(tmp_path, "vit", image_size=[32, 32], patch_size=[8, 8], **config)
    assert pairs.vision.tower == described(tmp_path, "vit", image_size=32, patch_size=8, **config).vision.tower


def test_muse_glimmer_may_have_fewer_layers_than_rope_bases(tmp_path):
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}, "layer_rope_theta": [5.0, 0, 5.0]}
    blocks = described(tmp_path, "muse_glimmer_text", num_hidden_layers=2, **rope).spec.blocks
    assert [block.rope is not None for block in blocks] == [True, False]


@pytest.mark.parametrize("model_type", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_where_the_two_levels_disagree_the_head_is_tied_as_in_transformers(model_type):
    config = {"tie_word_embeddings": False, "text_config": {"tie_word_embeddings": True}}
    expected = transformers.AutoConfig.for_model(model_type, **deepcopy(config)).tie_word_embeddings
    wrapper = wrappers()[model_type]
    assert wrapper.unwrap(config)["tie_word_embeddings"] is expected
