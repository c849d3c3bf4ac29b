import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import elm
from tests.checkpoints import write_llama
from tests.reference import llama_logits
from tests.training_runs import IDS, model_of, run_config, tensors, train


def test_the_adapter_the_merged_model_and_the_trained_one_agree(one_device, llama, chats, tmp_path):
    config = run_config(
        llama, chats, tmp_path / "run", "trainer.lora={rank: 4, alpha: 12, target_modules: [v_proj, lm_head]}"
    )
    trainer = elm.build_trainer(config)
    trainer.train()
    weights, adapter = tensors(llama), load_file(tmp_path / "run/adapter/adapter_model.safetensors")
    for path in ("lm_head", "model.layers.0.self_attn.v_proj", "model.layers.1.self_attn.v_proj"):
        a, b = (adapter.pop(f"base_model.model.{path}.lora_{half}.weight") for half in "AB")
        assert b.any()
        weights[f"{path}.weight"] += 3 * b @ a
    assert not adapter
    save_file(weights, write_llama(tmp_path / "by-hand") / "model.safetensors")
    expected = [llama_logits(tmp_path / "by-hand", ids) for ids in IDS]
    for model in (
        trainer.model,
        model_of(tmp_path / "run/model"),
        model_of(llama, f"model.adapter={tmp_path}/run/adapter"),
    ):
        np.testing.assert_allclose(model(IDS).logits, expected, atol=1e-4)


def test_an_adapter_trains_on_only_with_its_own_settings(one_device, llama, chats, tmp_path):
    adapter = train(llama, chats, tmp_path / "first", "trainer.lora.rank=4") / "adapter"
    with pytest.raises(elm.ConfigError, match="rank=4 and alpha=32"):
        elm.build_trainer(run_config(llama, chats, tmp_path / "no", f"model.adapter={adapter}", "trainer.lora.rank=8"))
    trainer = elm.build_trainer(
        run_config(llama, chats, tmp_path / "on", f"model.adapter={adapter}", "trainer.lora.rank=4")
    )
    np.testing.assert_allclose(trainer.model(IDS).logits, model_of(tmp_path / "first/model")(IDS).logits, atol=1e-4)

    config = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(json.dumps(config | {"use_dora": True}))
    with pytest.raises(elm.CheckpointError, match="use_dora"):
        model_of(llama, f"model.adapter={adapter}")


def test_a_target_that_names_no_layer_is_refused(llama, chats, tmp_path):
    with pytest.raises(elm.ConfigError, match=r"names qproj.*q_proj"):
        elm.build_trainer(run_config(llama, chats, tmp_path, "trainer.lora.target_modules=[qproj]"))
