"""What `inference.adapters` refuses before the weights load, and what it counts."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import elm
from elm.builders.auxiliary import beside_training
from elm.builders.inference import check_differences, resolve_inference
from elm.errors import CheckpointError, ConfigError
from elm.hub import Repository
from elm.plan.preflight import preflight
from tests.adapters import write_adapter
from tests.checkpoints import write_llama
from tests.encoders import write_bert
from tests.speech import write_bart
from tests.tokenizer import TEMPLATE

pytestmark = pytest.mark.usefixtures("one_device")
FAULTS = {
    "sets use_dora": {"use_dora": True},
    "is an adapter for SEQ_CLS": {"task_type": "SEQ_CLS"},
    r"outside the blocks \(lm_head\)": {"targets": ["lm_head"]},
    "holds model.norm.weight whole": {"extra": {"model.norm.weight": np.ones(64)}},
    "trained tokens": {"extra": {"model.embed_tokens.token_adapter.trainable_tokens_delta": np.ones((1, 64))}},
    "layers.2.mlp.up_proj.lora_A.weight, which adapts no": {
        "extra": {"model.layers.2.mlp.up_proj.lora_A.weight": np.ones((4, 64))}
    },
    "has no factors": {"targets": []},
    "sets lora_bias": {"lora_bias": True},
}


def config_of(model, adapter, *overrides):
    return elm.load_config(str(model), "loader.dtype=fp32", f"inference.adapters={{mine: {adapter}}}", *overrides)


@pytest.fixture
def adapter(llama, tmp_path):
    return write_adapter(llama, tmp_path / "adapter", 4, ["q_proj"])


@pytest.mark.parametrize("fault", FAULTS)
def test_an_adapter_that_cannot_share_a_batch_is_named_with_the_cause(llama, tmp_path, fault):
    adapter = write_adapter(llama, tmp_path / "adapter", 4, **{"targets": ["q_proj"]} | FAULTS[fault])
    with pytest.raises(ConfigError, match=f"inference.adapters.mine .*{fault}"):
        resolve_inference(config_of(llama, adapter))


def test_what_does_not_go_with_the_adapters_is_refused(llama, adapter, tmp_path):
    for model, overrides, fault in [
        (write_llama(tmp_path / "narrow", hidden_size=32), [], "mine cannot be served.*q_proj"),
        (llama, ["inference.served_model_name=mine"], "under which the base is served"),
        (llama, [f"model.adapter={adapter}"], "needs a base without an adapter"),
        (write_bert(tmp_path / "bert"), [], "inference.adapters is for models that continue"),
        (write_bart(tmp_path / "bart"), [], "inference.adapters is for models that continue"),
    ]:
        with pytest.raises(ConfigError, match=fault):
            resolve_inference(config_of(model, adapter, *overrides))


def test_values_that_are_not_finite_are_refused(llama, tmp_path):
    path = "model.layers.0.self_attn.k_proj"
    broken = {f"{path}.lora_A.weight": np.ones((4, 64)), f"{path}.lora_B.weight": np.full((32, 4), np.nan)}
    with pytest.raises(CheckpointError, match=r"k_proj\.lora_B.* not finite"):
        elm.build_engine(config_of(llama, write_adapter(llama, tmp_path / "adapter", 4, [], extra=broken)))


def test_another_base_is_pointed_out_and_another_template_is_refused(llama, tmp_path, capsys):
    adapter = write_adapter(llama, tmp_path / "adapter", 4, ["q_proj"], base_model_name_or_path="org/other")
    (template := adapter / "chat_template.jinja").write_text("{# Reworded #}" + TEMPLATE)
    resolve_inference(config_of(llama, adapter))
    assert "was trained on org/other" in " ".join(capsys.readouterr().err.split())
    template.write_text("Chat: " + TEMPLATE)
    with pytest.raises(ConfigError, match="trained with another chat template"):
        resolve_inference(config_of(llama, adapter))
    chosen = resolve_inference(config_of(llama, adapter, f"model.chat_template={template}"))
    assert chosen.engine.preprocessor.chat.tokenizer.chat_template == "Chat: " + TEMPLATE


def test_the_plan_counts_the_factors_and_training_leaves_them_out(llama, adapter):
    configs = config_of(llama, adapter), elm.load_config(str(llama), "loader.dtype=fp32")
    with_adapter, without = (preflight(config)["memory"]["weights"] for config in configs)
    assert with_adapter - without == 2 * 4 * (64 + 64) * 4
    assert not beside_training(configs[0], 32).inference.adapters


def test_a_folder_is_found_beside_the_config(llama, adapter):
    path = adapter.parent / "serve.yaml"
    path.write_text(f"model: {{name_or_path: {llama}}}\ninference: {{adapters: {{v1.5: adapter}}}}")
    assert elm.load_config(path).inference.adapters == {"v1.5": str(adapter)}


def test_a_hub_base_that_changed_since_the_adapter_was_trained_is_refused(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(Repository, "commit", property(lambda self: self.revision or "new"))
    adapter = write_adapter(
        llama, tmp_path / "adapter", 4, ["q_proj"], base_model_name_or_path="org/base", revision="old"
    )
    config = config_of(llama, adapter)
    description = resolve_inference(config).model.description

    def check(revision):
        model = SimpleNamespace(description=replace(description, checkpoint=Repository("org/base", revision)))
        check_differences(config, model, None)

    with pytest.raises(ConfigError, match="was trained on org/base at old, which has changed"):
        check(None)
    check("old")
    check("main")
