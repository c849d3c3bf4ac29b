import json

import jax
import numpy as np
import pytest

import elm
from elm.config import LoraConfig
from elm.layers.lora import Lora, with_lora_dropout
from elm.models.lora import attach_lora
from tests.training_runs import assert_same_tensors, logged, model_of, run_config, train

pytestmark = pytest.mark.usefixtures("one_device")


def adapted(folder, **config):
    model, random = model_of(folder), np.random.default_rng(0)
    attach_lora(model, LoraConfig(rank=4, alpha=4, **config))
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else random.normal(0, 0.2, x.shape).astype("f"), model)


def test_dropout_zeroes_its_share_of_the_inputs_and_keeps_the_mean(llama, monkeypatch):
    model = adapted(llama, dropout=0.25)
    monkeypatch.setattr(Lora, "__call__", lambda self, x, runtime: x)
    keys = np.arange(4, dtype=np.uint32).reshape(2, 2)
    blocks = [with_lora_dropout(model.layers.runs[0], keys, layer).mlp for layer in (0, 1)]
    linears = blocks[0].up_proj, blocks[0].gate_proj, blocks[1].up_proj
    rows = np.concatenate([linear.lora(np.ones((2, 100, 100), np.float32), None) for linear in linears])
    assert np.unique(rows).tolist() == [0, pytest.approx(4 / 3)]
    np.testing.assert_allclose(rows.mean((1, 2)), 1, atol=0.03)
    assert len(np.unique(rows, axis=0)) == 6


@pytest.mark.slow
def test_a_run_with_dropout_differs_and_resumes_exactly(llama, chats, tmp_path):
    settings = "trainer.scheduler=constant", "trainer.lora={rank: 4, dropout: 0.5}"
    whole = train(llama, chats, tmp_path / "whole", *settings)
    train(llama, chats, tmp_path / "parts", *settings, "trainer.max_training_steps=2")
    assert_same_tensors(whole / "model", train(llama, chats, tmp_path / "parts", *settings) / "model")
    assert logged(train(llama, chats, tmp_path / "none", *settings, "trainer.lora.dropout=0"))[1:] != logged(whole)[1:]
    assert json.loads((whole / "adapter/adapter_config.json").read_text())["lora_dropout"] == 0.5
    with pytest.raises(elm.ConfigError, match="only within the blocks"):
        elm.build_trainer(run_config(llama, chats, tmp_path, *settings, "trainer.lora.target_modules=[lm_head]"))
