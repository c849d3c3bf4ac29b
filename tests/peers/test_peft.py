"""Adapters that PEFT wrote, against PEFT's logits."""

import numpy as np
import peft
import pytest
import torch

import elm
from elm.builders.export import export_hf
from tests.peers.families import reload, write_checkpoint
from tests.training_runs import IDS, model_of

pytestmark = pytest.mark.usefixtures("one_device")
PATTERNS = {"rank_pattern": {"v_proj": 2, "0.self_attn.q_proj": 6}, "alpha_pattern": {r"layers\.1\..*": 3}}
# qwen3's head is tied, and llama's is not.
CASES = {
    "patterns": ("llama", PATTERNS | {"use_rslora": True}),
    "saved-modules": ("llama", {"modules_to_save": ["lm_head", "embed_tokens", "input_layernorm"]}),
    "biases": ("llama", {"bias": "all"}),
    "head": ("llama", {"target_modules": ["q_proj", "lm_head"]}),
    "tied-head": ("qwen3", {"target_modules": ["q_proj", "lm_head"]}),
    "tied-table": ("qwen3", {"target_modules": ["q_proj", "embed_tokens"]}),
    "scaled-table": ("gemma2", {"target_modules": ["q_proj", "embed_tokens", "lm_head"]}),
    "tied-saved-table": ("qwen3", {"modules_to_save": ["embed_tokens"]}),
    "tied-saved-head": ("qwen3", {"modules_to_save": ["lm_head"]}),
    "kept-tied-saved": ("qwen3", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "kept-tied-table": ("qwen3", {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True}),
    "dora": ("gemma2", {"use_dora": True, "target_modules": ["q_proj", "embed_tokens"]}),
    "token-rows": ("qwen3", {"trainable_token_indices": [int(IDS[0, 0]), 4]}),
    "experts-and-routers": ("qwen3_moe", {"target_modules": "all-linear"}),
    "swapped-experts": ("llama4_text", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
}


def write_adapter(folder, family, settings, **saving):
    base = write_checkpoint(folder / "base", family, "causal-lm")
    settings = {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]} | settings
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **settings))
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder / "adapter", **saving)
    again = peft.PeftModel.from_pretrained(reload(folder / "base", "causal-lm"), folder / "adapter")
    return again.eval().requires_grad_(False)(torch.tensor(IDS)).logits


@pytest.mark.parametrize("case", CASES)
def test_logits_with_the_adapter_and_after_merging_it(tmp_path, case):
    expected, adapter = write_adapter(tmp_path, *CASES[case]), f"model.adapter={tmp_path}/adapter"
    np.testing.assert_allclose(model_of(tmp_path / "base", adapter)(IDS).logits, expected, atol=2e-4)
    export_hf(elm.load_config(str(tmp_path / "base"), "loader.dtype=fp32", adapter), tmp_path / "merged")
    with torch.no_grad():
        merged = reload(tmp_path / "merged", "causal-lm")(torch.tensor(IDS)).logits
    np.testing.assert_allclose(merged, expected, atol=2e-4)


def test_a_merge_scales_each_layer_by_its_pattern(tmp_path):
    expected = write_adapter(tmp_path, "llama", PATTERNS)
    recipe = {"merge_method": "passthrough", "models": [{"model": f"{tmp_path}/base+{tmp_path}/adapter"}]}
    np.testing.assert_allclose(model_of(elm.merge(recipe, tmp_path / "out"))(IDS).logits, expected, atol=2e-4)


@pytest.mark.parametrize("start", ["pissa", "olora"])
def test_a_start_that_changes_the_base_is_refused(tmp_path, start):
    write_adapter(tmp_path, "llama", {"init_lora_weights": start})
    with pytest.raises(elm.CheckpointError, match=start):
        model_of(tmp_path / "base", f"model.adapter={tmp_path}/adapter")


@pytest.mark.parametrize("whole", [False, True])
def test_an_adapter_for_a_resized_table_loads_with_its_tokenizer(tmp_path, whole):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    write_checkpoint(base, "qwen3", "causal-lm")
    model, tokenizer = reload(base, "causal-lm"), elm.build_tokenizer(str(base))
    tokenizer.add_tokens(["<a>", "<b>"])
    model.resize_token_embeddings(322)
    trained = {"modules_to_save": ["embed_tokens", "lm_head"]} if whole else {"trainable_token_indices": [321, 320]}
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], **trained))
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(adapter)
    tokenizer.save_pretrained(adapter)
    settings = [
        f"model.adapter={adapter}",
        *["model.config_overrides.vocab_size=322", f"model.tokenizer={adapter}"] * whole,
    ]
    ids = np.where(np.arange(24) == 3, 321, IDS)
    expected = model.eval().requires_grad_(False)(torch.tensor(ids)).logits
    np.testing.assert_allclose(model_of(base, *settings)(ids).logits, expected, atol=2e-4)
    assert elm.build_tokenizer(elm.load_config(str(base), *settings)).encode("<b>") == [321]
