import json

import pytest

import elm
from elm.formats.checkpoint import open_checkpoint
from elm.ops.rope import LinearRope, Llama3Rope, Rope
from elm.tasks import describe

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "factor": 2.0}
PARTIAL = {"rope_type": "default", "rope_theta": 5.0, "partial_rotary_factor": 0.5}
BY_LAYER = {"full_attention": LINEAR | {"rope_theta": 5.0}, "sliding_attention": {"rope_theta": 6.0}}


def spec_of(folder, **config):
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **config}))
    return describe(open_checkpoint(str(folder))).spec


def test_omitted_keys_take_the_familys_defaults(tmp_path):
    found = spec_of(tmp_path)
    assert (found.hidden_size, found.blocks[0].mixer.kv_heads, found.norm.eps, found.head.tied) == (
        4096,
        32,
        1e-6,
        False,
    )
    assert found.blocks[0].mixer.rope == Rope(128, 10000.0)


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_theta": 5e5, "rope_scaling": {"type": "llama3", **LLAMA3}},
        {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        {"rope_parameters": {"rope_theta": 5e5, "rope_type": "llama3", **LLAMA3}},
    ],
)
def test_every_spelling_of_rope_is_read(tmp_path, spelling):
    assert spec_of(tmp_path, **spelling).blocks[0].mixer.rope == Llama3Rope(128, 5e5, **LLAMA3)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"rope_scaling": {"type": "wobbly"}}, "wobbly"),
        ({"rope_theta": "500000.5"}, "rope_theta"),
        ({"model_type": "swin"}, "swin.*llama"),
        ({"hidden_act": "mish"}, "mish"),
        ({"model_type": "speech_to_text", "num_mel_bins": 80}, "a speech model"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "bert", "position_embedding_type": "relative_key"}, "relative_key"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "inverse_layer"),
    ],
)
def test_what_elm_cannot_compute_is_refused(tmp_path, config, message):
    with pytest.raises(elm.CheckpointError, match=message):
        spec_of(tmp_path, **config)


@pytest.mark.parametrize(
    ("model_type", "name", "task"),
    [
        ("gpt2", "GPT2LMHeadModel", "causal-lm"),
        ("qwen3", "Qwen3ForSequenceClassification", "sequence-classification"),
        ("roberta", "RobertaForMaskedLM", "embedding"),
        ("t5", "T5WithLMHeadModel", "seq2seq"),
        ("bert", "BertForTokenClassification", "token-classification"),
        ("bert", "BertForMultipleChoice", None),
        ("t5", "T5EncoderModel", None),
    ],
)
def test_the_task_is_detected_or_named_as_unsupported(tmp_path, model_type, name, task):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, "architectures": [name]}))
    if task is None:
        with pytest.raises(elm.ConfigError, match=f"{name}, and {model_type} supports"):
            describe(open_checkpoint(str(tmp_path)))
    else:
        assert describe(open_checkpoint(str(tmp_path))).task.name == task


@pytest.mark.parametrize(
    ("model_type", "stored", "overrides", "rope"),
    [
        ("llama", LINEAR | {"rope_theta": 5.0}, {"rope_scaling": None}, Rope(128, 5.0)),
        ("llama", LINEAR | {"rope_theta": 5.0}, {"rope_theta": 7}, LinearRope(128, 7.0, 2.0)),
        ("gpt_neox", PARTIAL, {"rope_scaling": LINEAR}, LinearRope(48, 5.0, 2.0)),
        ("phi", PARTIAL, {"partial_rotary_factor": 0.25}, Rope(16, 5.0)),
    ],
)
def test_overrides_of_the_older_rope_keys_reach_rope_parameters(tmp_path, model_type, stored, overrides, rope):
    config = {"model_type": model_type, "rope_parameters": stored}
    if model_type == "phi":
        config["partial_rotary_factor"] = 0.5  # transformers saves it at both levels.
    assert describe(open_checkpoint(str(tmp_path)).with_config(config), overrides=overrides).spec.blocks[0].rope == rope


@pytest.mark.parametrize(
    ("config", "overrides", "message"),
    [
        ({"model_type": "llama"}, {"rope_scaling": "yarn"}, "must be a mapping"),
        ({"model_type": "gemma4_text"}, {"rope_scaling": None}, "without a rope"),
    ],
)
def test_a_bad_rope_override_is_refused(tmp_path, config, overrides, message):
    with pytest.raises(elm.ConfigError, match=message):
        describe(open_checkpoint(str(tmp_path)).with_config(config), overrides=overrides)


@pytest.mark.parametrize(
    ("config", "key", "value"),
    [
        ({"model_type": "gpt2"}, "rope_theta", 7.0),
        ({"model_type": "gpt_neox", "rotary_emb_base": 5}, "rope_theta", 7.0),
        ({"model_type": "gemma3_text", "rope_parameters": BY_LAYER}, "rope_theta", 7.0),
        ({"model_type": "gemma3_text", "rope_parameters": BY_LAYER}, "rope_scaling", None),
    ],
)
def test_a_rope_override_that_has_no_effect_is_named(tmp_path, capsys, config, key, value):
    describe(open_checkpoint(str(tmp_path)).with_config(config), overrides={key: value})
    assert f"config_overrides.{key} has no effect" in capsys.readouterr().err
