"""Somebody pushes other weights to a model that a run began with."""

import json

import numpy as np
import pytest
from huggingface_hub import ModelCard

import elm
from elm.cli import main
from tests.checkpoints import write_llama
from tests.fake_hub import serving_hub
from tests.training_runs import IDS, assert_same_tensors, model_of, run_config, train

pytestmark = pytest.mark.usefixtures("one_device", "no_read_back")
NAME, LORA = "someone/llama", "trainer.lora.rank=2"


@pytest.fixture
def hub(llama, tmp_path, monkeypatch):
    with serving_hub(tmp_path / "cache", monkeypatch) as hub:
        hub.first = hub.push(NAME, llama)
        yield hub


@pytest.mark.parametrize("revision", ["null", "main"])
def test_a_run_and_its_adapter_stay_with_their_commit(hub, llama, chats, tmp_path, revision):
    settings = LORA, "trainer.scheduler=constant", f"model.revision={revision}"
    run = train(NAME, chats, tmp_path / "run", *settings, "trainer.max_training_steps=2")
    second = hub.push(NAME, write_llama(tmp_path / "other", seed=1))
    train(NAME, chats, run, *settings)
    assert_same_tensors(run / "model", train(llama, chats, tmp_path / "local", *settings[:2]) / "model")
    assert json.loads((run / "adapter/adapter_config.json").read_text())["revision"] == hub.first
    assert json.loads((run / "model/elm.json").read_text())["bases"][0]["commit"] == hub.first

    words = [NAME, f"model.adapter={run / 'adapter'}", "loader.dtype=fp32", f"model.revision={revision}"]
    assert main(["export", *words, "--out", str(tmp_path / "merged")]) == 0
    assert_same_tensors(tmp_path / "merged", run / "model")
    step = model_of(NAME, f"model.checkpoint={run / 'checkpoints/4'}")
    np.testing.assert_allclose(step(IDS).logits, model_of(run / "model")(IDS).logits, atol=1e-4)
    start = elm.build_model(run_config(NAME, chats, run, *settings), base=True)
    np.testing.assert_array_equal(start(IDS).logits, model_of(llama)(IDS).logits)
    with pytest.raises(elm.ConfigError, match="the content of model has changed"):
        train(NAME, chats, run, *settings, f"model.revision={second}")


def test_a_second_stage_and_its_export_name_the_hub_model(hub, chats, tmp_path):
    first = train(NAME, chats, tmp_path / "first", LORA)
    second = train(first, chats, tmp_path / "second", LORA)
    assert main(["export", str(second), "quantization=int8", "--out", str(tmp_path / "small")]) == 0
    for folder in (second / "model", second / "adapter", tmp_path / "small"):
        assert ModelCard.load(folder / "README.md").data.base_model == NAME
        assert tmp_path.name not in (folder / "elm.json").read_text()
