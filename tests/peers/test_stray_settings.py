"""Settings that a checkpoint leaves out, or has without need, mean what they mean to transformers."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

import elm
from tests.checkpoints import write_mistral3
from tests.peers.families import write_checkpoint
from tests.training_runs import model_of

pytestmark = pytest.mark.usefixtures("one_device")
IDS = np.random.default_rng(0).integers(3, 320, (1, 12))


@pytest.mark.parametrize("family", ["phi3", "mixtral", "mistral"])
def test_layer_types_in_a_family_that_has_none(tmp_path, family):
    write_checkpoint(tmp_path, family, "causal-lm", sliding_window=3)
    config = json.loads((tmp_path / "config.json").read_text())
    config["layer_types"] = ["full_attention"] * config["num_hidden_layers"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    expected = AutoModelForCausalLM.from_pretrained(tmp_path)(torch.tensor(IDS)).logits.detach()
    np.testing.assert_allclose(model_of(tmp_path)(IDS).logits, expected, atol=1e-4)


def test_layer_types_in_a_mistral_inside_a_wrapper(tmp_path):
    config = json.loads((write_mistral3(tmp_path) / "config.json").read_text())
    config["text_config"] |= {"sliding_window": 3, "layer_types": ["full_attention"] * 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    peer = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path).text_config)
    stored = load_file(tmp_path / "model.safetensors")
    peer.load_state_dict({name: stored[f"language_model.{name}"] for name in peer.state_dict()})
    np.testing.assert_allclose(model_of(tmp_path)(IDS).logits, peer(torch.tensor(IDS)).logits.detach(), atol=1e-4)


def test_t5_without_do_sample_is_greedy(tmp_path):
    write_checkpoint(tmp_path, "t5", "seq2seq")
    peer = AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    expected = peer.generate(torch.tensor(IDS), max_new_tokens=8, use_cache=False)[0, 1:].tolist()
    engine = elm.build_engine(elm.load_config(str(tmp_path), "loader.dtype=fp32"))
    assert engine.generate(IDS[0].tolist(), elm.SamplingParams(max_tokens=8))[0].outputs[0].token_ids == expected
