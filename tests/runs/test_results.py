"""What a run exports beside its weights."""

import json
import re
import shlex

import numpy as np
import pytest
from safetensors.numpy import load_file

import elm
from elm.cli import main
from elm.data.tokenizer import read_tokenizer
from tests.data.chat.test_template import CALLING, TOOLS
from tests.training_runs import assert_same_tensors, model_of, run_config, tensors

pytestmark = pytest.mark.usefixtures("one_device")


@pytest.mark.slow
def test_qlora_on_tools_exports_the_trained_template_and_names_the_other_merge(llama, tmp_path, capsys):
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}]}
    messages = [CALLING[0], call, *CALLING[2:]]
    (data := tmp_path / "a.jsonl").write_text(json.dumps({"messages": messages, "tools": TOOLS}))
    settings = ["model.chat_template=chatml", "quantization=int8", "trainer.lora={rank: 2, alpha: 2}"]
    settings += ["trainer.max_training_steps=1", "trainer.max_length=384", "trainer.total_batch_size=1"]
    trainer = elm.build_trainer(run_config(llama, data, run := tmp_path / "my run", *settings))
    trainer.train()
    (command,) = re.findall("`elm (export .*)`", capsys.readouterr().err)
    merged = tmp_path / "merged"
    assert main([*shlex.split(command.replace("FOLDER", str(merged))), "loader=fp32"]) == 0
    elm.build_model(run / "checkpoints/1").save_pretrained(tmp_path / "saved")

    batch = trainer._datasets.train[0]
    trained = batch["input_ids"][batch["segment_ids"] > 0].tolist()
    for folder in (run / "model", merged, tmp_path / "saved"):
        tokenizer = read_tokenizer(folder)
        assert tokenizer.apply_chat_template(messages, tools=TOOLS, return_dict=False) == trained
        assert '<tool_call>{"name": "f"' in tokenizer.decode(trained)

    name, adapter = "model.layers.0.self_attn.q_proj", load_file(run / "adapter/adapter_model.safetensors")
    down, up = (adapter[f"base_model.model.{name}.lora_{half}.weight"] for half in "AB")
    np.testing.assert_allclose(
        tensors(merged)[f"{name}.weight"], tensors(llama)[f"{name}.weight"] + up @ down, atol=1e-6
    )


def test_a_folder_may_be_named_with_a_tilde(llama, tmp_path, monkeypatch, no_read_back):
    monkeypatch.chdir(tmp_path)
    model_of(llama).save_pretrained("~draft")
    assert_same_tensors(tmp_path / "~draft", llama)


def test_an_export_whose_tokenizer_reads_back_otherwise_is_not_kept(llama, tmp_path, monkeypatch, capsys):
    def with_other_template(folder):
        tokenizer = read_tokenizer(folder)
        tokenizer.chat_template = "!" + tokenizer.chat_template
        return tokenizer

    monkeypatch.setattr("elm.data.chat.export.read_tokenizer", with_other_template)
    assert main(["export", str(llama), "--out", str(tmp_path / "out")]) == 2
    assert "gives a conversation other token ids" in capsys.readouterr().err and not (tmp_path / "out").exists()
