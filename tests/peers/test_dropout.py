"""`trainer.dropout` against transformers in training mode. Both drop one fixed pattern."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import peft
import pytest
import torch

from elm.formats.peft.export import export_adapter
from tests.peers.families import reload, write_checkpoint
from tests.training_runs import IDS, trainable_plan, with_moved_adapter

pytestmark = pytest.mark.usefixtures("one_device")
CASES = [
    ("gpt2", "causal-lm"),
    ("deepseek_v3", "causal-lm"),
    ("roberta", "sequence-classification"),
    ("distilbert", "question-answering"),
    ("modernbert", "token-classification"),
    ("t5", "seq2seq"),
    ("bart", "seq2seq"),
]


def every_third(x, p=0.5, training=True, inplace=False):
    return x * (torch.arange(x.shape[-1]) % 3 > 0) / (1 - p) if training and p else x


@pytest.fixture
def same_draws(monkeypatch):
    def kept(keys, place, rate, shape):
        return jnp.broadcast_to(jnp.arange(shape[-1]) % 3 > 0, (len(keys), *shape))

    monkeypatch.setattr("torch.nn.functional.dropout", every_third)
    monkeypatch.setattr("elm.layers.dropout.draw_kept", kept)
    monkeypatch.setattr("elm.layers.lora.draw_kept", kept)


def with_rates(folder):
    """Each key gets a rate of its own, so that one taken for another shows."""
    config = json.loads((folder / "config.json").read_text())
    keys = sorted(key for key in config if re.search("dropout|pdrop", key))
    (folder / "config.json").write_text(json.dumps(config | {key: 0.1 + 0.07 * at for at, key in enumerate(keys)}))


@jax.jit
def outputs(model, inputs):
    if model.task == "seq2seq":
        return model.vocabulary_head()(model.decoder_states(inputs, inputs))
    hidden = model.forward(inputs).hidden
    return model.vocabulary_head()(hidden) if model.task == "causal-lm" else model.read_out(hidden, inputs)


@pytest.mark.parametrize(("family", "task"), CASES)
def test_each_rate_applies_where_transformers_applies_it(tmp_path, same_draws, family, task):
    write_checkpoint(tmp_path, family, task)
    with_rates(tmp_path)
    ids = torch.tensor(IDS)
    theirs = reload(tmp_path, task).train().requires_grad_(False)
    expected = theirs(ids, **{"decoder_input_ids": ids} if task == "seq2seq" else {})
    expected = torch.stack(expected[:2], -1) if task == "question-answering" else expected.logits
    model = trainable_plan(tmp_path, "trainer.dropout=true")[0].build()
    inputs = model.as_inputs(IDS, None)._replace(dropout_keys=np.zeros((2, 2), np.uint32))
    np.testing.assert_allclose(outputs(model, inputs), expected, atol=5e-4)


def test_dora_with_dropout_has_pefts_gradients(tmp_path, same_draws):
    write_checkpoint(tmp_path / "base", "llama", "causal-lm")
    plan, trainer = trainable_plan(
        tmp_path / "base", "trainer.lora={use_dora: true, dropout: 0.25, target_modules: [v_proj]}"
    )
    model = with_moved_adapter(plan.build(trainer.lora))
    export_adapter(model, tmp_path / "adapter")
    theirs = peft.PeftModel.from_pretrained(
        reload(tmp_path / "base", "causal-lm"), tmp_path / "adapter", is_trainable=True
    )
    theirs.train()(torch.tensor(IDS)).logits.square().mean().backward()
    inputs = model.as_inputs(IDS, None)._replace(dropout_keys=np.zeros((2, 2), np.uint32))
    ours = (
        jax.jit(jax.grad(lambda model: jnp.square(outputs(model, inputs)).mean()))(model)
        .layers.runs[0]
        .attention.v_proj.lora
    )
    layer = theirs.base_model.model.model.layers[0].self_attn.v_proj
    for found, expected in (
        (ours.a, layer.lora_A),
        (ours.b, layer.lora_B),
        (ours.magnitude, layer.lora_magnitude_vector),
    ):
        np.testing.assert_allclose(found.get_value()[0], expected["default"].weight.grad, atol=1e-5)
