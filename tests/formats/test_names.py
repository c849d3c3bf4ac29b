import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import elm
from elm.models import family
from elm.models.families import llama as llama_family
from tests.checkpoints import LLAMA, write_llama
from tests.training_runs import model_of, tensors

pytestmark = pytest.mark.usefixtures("one_device")


def test_old_spellings_load_and_unknown_tensors_are_refused(tmp_path):
    stored = tensors(write_llama(tmp_path, tie_word_embeddings=True))
    old = {name.removeprefix("model.").replace("norm.weight", "norm.gamma"): value for name, value in stored.items()}
    extra = {"lm_head.weight": old["embed_tokens.weight"].copy(), "layers.0.self_attn.rotary_emb.inv_freq": np.ones(2)}
    save_file(old | extra | {"v_head.summary.weight": np.ones(2)}, tmp_path / "model.safetensors")
    model = model_of(tmp_path)
    assert model.head is None
    np.testing.assert_array_equal(model.norm.weight.get_value(), stored["model.norm.weight"])
    save_file(old | extra | {"layers.2.mlp.up_proj.weight": np.ones(2)}, tmp_path / "model.safetensors")
    with pytest.raises(elm.CheckpointError, match=r"holds layers.2.mlp.up_proj.weight, which"):
        model_of(tmp_path)


def test_a_bias_that_the_head_lacks_is_refused(tmp_path):
    save_file(tensors(write_llama(tmp_path)) | {"lm_head.bias": np.ones(320)}, tmp_path / "model.safetensors")
    with pytest.raises(elm.CheckpointError, match=r"holds lm_head.bias"):
        model_of(tmp_path)


def test_an_override_may_leave_layers_out(llama, capsys):
    assert len(model_of(llama, "model.config_overrides.num_hidden_layers=1").layers.blocks) == 1
    assert "config_overrides leaves out model.layers.1." in capsys.readouterr().err


def test_a_setting_that_no_family_reads_is_refused_if_transformers_acts_on_it_and_else_named(tmp_path, capsys):
    with pytest.raises(elm.CheckpointError, match="sets is_causal to false"):
        model_of(write_llama(tmp_path, is_causal=False))
    model_of(write_llama(tmp_path, logit_scale=2, unsloth_version="1"))
    assert "sets logit_scale, which llama does not have" in capsys.readouterr().err


def test_a_token_classifiers_head_is_not_taken_for_a_sequence_classifiers(tmp_path, capsys):
    names = {"0": "O", "1": "B-PER"}
    stored = tensors(write_llama(tmp_path, architectures=["LlamaForTokenClassification"], id2label=names))
    head = {"score.weight": np.ones((2, 64), np.float32), "score.bias": np.ones(2, np.float32)}
    save_file(stored | head, tmp_path / "model.safetensors")
    model = model_of(tmp_path, "model.task=sequence-classification")
    assert model.labels == ("LABEL_0", "LABEL_1")
    assert abs(model.classifier.weight.get_value()).max() < 0.2
    assert "is a LlamaForTokenClassification, whose head is for another task" in capsys.readouterr().err


def test_a_stored_head_that_differs_from_the_table_is_used(tmp_path):
    stored = tensors(write_llama(tmp_path))
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"tie_word_embeddings": True}))
    np.testing.assert_array_equal(model_of(tmp_path).head.weight.get_value(), stored["lm_head.weight"])


def test_a_head_is_made_new_only_when_missing_or_asked_for(tmp_path, capsys):
    stored = tensors(write_llama(tmp_path, architectures=["LlamaForSequenceClassification"]))
    assert model_of(tmp_path).labels == ("LABEL_0", "LABEL_1")
    assert "score is new and random" in " ".join(capsys.readouterr().err.split())
    save_file(stored | {"score.weight": np.ones((3, 64), np.float32)}, tmp_path / "model.safetensors")
    with pytest.raises(elm.CheckpointError, match=r"score.weight has the shape \[3, 64\]"):
        model_of(tmp_path)
    assert (model_of(tmp_path, "model.num_labels=3").classifier.weight.get_value() == 1).all()
    assert model_of(tmp_path, "model.num_labels=1").classifier.weight.get_value().shape == (1, 64)


def test_a_family_registered_from_outside_loads(tmp_path, monkeypatch):
    monkeypatch.setattr(family, "_families", dict(family.families()))
    write_llama(tmp_path, model_type="alpaca")
    defaults = {"hidden_act": "silu", "initializer_range": 0.02}
    defaults["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e3}
    alpaca = elm.Family(
        model_type="alpaca",
        architecture=lambda config: llama_family.shape(defaults | config),
        names=llama_family.NAMES,
        classes={"causal-lm": "AlpacaForCausalLM"},
    )
    elm.register_family(alpaca)
    np.testing.assert_array_equal(model_of(tmp_path).norm.weight.get_value(), tensors(tmp_path)["model.norm.weight"])
