"""Adapters that elm trained, against PEFT's logits."""

import warnings

import numpy as np
import peft
import pytest
import torch
import transformers

import elm
from tests.peers.families import reload, write_checkpoint
from tests.training_runs import model_of, run_config

pytestmark = pytest.mark.usefixtures("one_device", "no_read_back")
TOKENS = ["model.added_tokens=[Count]", "model.special_tokens={pad_token: '<pad>'}"]
# qwen3's and gemma2's heads are tied, and the others are not.
CASES = {
    "dora-rslora-table-head": (
        "gemma2",
        "{use_dora: true, use_rslora: true, target_modules: [q_proj, down_proj, embed_tokens, lm_head]}",
        *TOKENS,
    ),
    "saved-regex-untied-rows": (
        "llama",
        r"{target_modules: '.*\.1\..*[qv]_proj', modules_to_save: [lm_head, input_layernorm]}",
        *TOKENS,
    ),
    "tied-rows-frozen": ("qwen3", "{dropout: 0.1}", r"trainer.frozen='layers\.0\.'", *TOKENS),
    "experts": ("mixtral", "{target_modules: all-linear}"),
    "interleaved-experts": ("gpt_oss", "{target_modules: [gate_up_proj]}"),
}


def in_peft(base, adapter, task="causal-lm"):
    model = reload(base, task)
    if (adapter / "tokenizer.json").exists():
        model.resize_token_embeddings(len(transformers.AutoTokenizer.from_pretrained(adapter)))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        return peft.PeftModel.from_pretrained(model, adapter).eval().requires_grad_(False)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.exhaustive_except("dora-rslora-table-head", "saved-regex-untied-rows", "experts")
def test_peft_the_merged_model_and_the_reloaded_adapter_give_the_trained_logits(chats, tmp_path, case):
    family, lora, *more = CASES[case]
    base, run = tmp_path / "base", tmp_path / "run"
    untrained = write_checkpoint(base, family, "causal-lm").requires_grad_(False)
    settings = f"trainer.lora={lora}", "trainer.lora.rank=4", "trainer.max_training_steps=2", "trainer.max_length=64"
    trainer = elm.build_trainer(run_config(base, chats, run, *settings, "trainer.learning_rate=1e-2", *more))
    trainer.train()
    ids = np.random.default_rng(0).integers(3, 320, (2, 24))
    assert np.abs(trainer.model(ids).logits[..., :320] - untrained(torch.tensor(ids)).logits.numpy()).max() > 0.01
    ids[:, 5:7] = (320, 321) if more else (3, 4)
    logits = trainer.model(ids).logits
    np.testing.assert_allclose(in_peft(base, run / "adapter")(torch.tensor(ids)).logits, logits, atol=3e-4)
    merged = reload(run / "model", "causal-lm").requires_grad_(False)
    np.testing.assert_allclose(merged(torch.tensor(ids)).logits, logits, atol=3e-4)
    np.testing.assert_allclose(model_of(base, f"model.adapter={run}/adapter")(ids).logits, logits, atol=3e-4)
