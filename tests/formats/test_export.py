import json

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from elm.cli import main
from tests.checkpoints import write_llama
from tests.families import write_config
from tests.training_runs import tensors

pytestmark = pytest.mark.usefixtures("one_device")


@pytest.fixture
def no_room(monkeypatch):
    monkeypatch.setattr("elm.formats.hf.export.device_memory", lambda _: 10**6)
    monkeypatch.delattr("elm.formats.hf.export.load_weights")


def export(folder, out, *words):
    return main(["export", str(folder), *words, "--out", str(out)])


def test_a_model_that_fills_the_device_is_not_loaded_twice(no_room, llama, tmp_path, capsys):
    assert export(llama, tmp_path / "out", "loader.dtype=fp32") == 0
    assert "Two copies do not fit" in capsys.readouterr().err
    np.testing.assert_equal(tensors(tmp_path / "out"), tensors(llama))


def test_the_configs_follow_a_stored_head_and_another_template(no_room, tmp_path):
    folder = write_llama(tmp_path / "base", eos_token_id=0)
    for name, change in [
        ("config", {"tie_word_embeddings": True}),
        ("tokenizer_config", {"eos_token": "<|endoftext|>"}),
    ]:
        (folder / f"{name}.json").write_text(json.dumps(json.loads((folder / f"{name}.json").read_text()) | change))
    assert export(folder, tmp_path / "out", "loader.dtype=fp32", "model.chat_template=chatml") == 0
    assert json.loads((tmp_path / "out/config.json").read_text())["tie_word_embeddings"] is False
    assert json.loads((tmp_path / "out/generation_config.json").read_text())["eos_token_id"] == [0, 2]


def test_the_config_names_no_code_that_the_export_lacks(no_room, tmp_path):
    folder = write_llama(tmp_path / "base", auto_map={"AutoConfig": "configuration_own.OwnConfig"})
    assert export(folder, tmp_path / "out", "loader.dtype=fp32") == 0
    assert "auto_map" not in json.loads((tmp_path / "out/config.json").read_text())


def test_the_pooling_is_kept_in_a_folder_of_any_name(no_room, tmp_path):
    folder = write_llama(tmp_path / "base")
    (folder / "modules.json").write_text(json.dumps([{"type": "sentence_transformers.models.Pooling", "path": "pool"}]))
    (folder / "pool").mkdir()
    (folder / "pool/config.json").write_text(json.dumps({"pooling_mode": "max"}))
    assert export(folder, tmp_path / "out", "loader.dtype=fp32", "model.task=embedding") == 0
    assert json.loads((tmp_path / "out/pool/config.json").read_text()) == {"pooling_mode": "max"}


def test_an_embedder_is_refused_if_a_module_would_be_lost(tmp_path, capsys):
    modules = [{"type": "sentence_transformers.models.Dense", "path": "2_Dense"}]
    (write_config(tmp_path, "bert") / "modules.json").write_text(json.dumps(modules))
    assert export(tmp_path, tmp_path / "out") == 2
    assert "has no model.safetensors for its Dense module" in capsys.readouterr().err


def test_an_adapter_below_one_step_of_bf16_reaches_an_f16_file(llama, tmp_path):
    halves = {"A": np.full((1, 64), 1, np.float32), "B": np.full((320, 1), 2**-11, np.float32)}
    save_file(
        {f"base_model.model.lm_head.lora_{half}.weight": value for half, value in halves.items()},
        tmp_path / "adapter_model.safetensors",
    )
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 1, "lora_alpha": 1}))
    assert export(llama, tmp_path / "m.gguf", f"model.adapter={tmp_path}", "loader.param_dtype=bf16") == 0
    (head,) = (one.data for one in gguf.GGUFReader(tmp_path / "m.gguf").tensors if one.name == "output.weight")
    base = tensors(llama)["lm_head.weight"].astype("bfloat16").astype(np.float32)
    np.testing.assert_array_equal(head, (base + 2**-11).astype(np.float16))
