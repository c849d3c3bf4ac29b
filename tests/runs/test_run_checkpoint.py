"""A run's checkpoints/STEP, wherever a config or a model may be named."""

import json

import numpy as np
import pytest

import elm
from elm.cli import main
from elm.runs.steps import being_read, saved_steps
from tests.checkpoints import write_llama
from tests.training_runs import IDS, assert_same_tensors, logged, model_of, run_config, train

pytestmark = pytest.mark.usefixtures("one_device")
EACH_STEP = "trainer={scheduler: constant, save_steps: 1, save_total_limit: null}"


@pytest.mark.parametrize(
    "settings", [["trainer.frozen=layers.0"], ["trainer.lora.rank=4", "quantization=nf4", "model.added_tokens=[new]"]]
)
@pytest.mark.slow
@pytest.mark.exhaustive_except("settings0")
def test_an_earlier_step_is_the_model_of_a_run_that_ended_there(llama, chats, tmp_path, capsys, settings):
    settings = EACH_STEP, "data.eval=0.2", *settings
    step = train(llama, chats, tmp_path / "long", *settings) / "checkpoints/2"
    short = train(llama, chats, tmp_path / "short", *settings, "trainer.max_training_steps=2")
    expected = model_of(short / "model")(IDS).logits
    for config in (step, {"model": {"name_or_path": step}, "loader": {"dtype": "fp32"}}):
        np.testing.assert_allclose(elm.build_model(config)(IDS).logits, expected, atol=1e-4)
    assert main(["export", str(step), "--out", str(tmp_path / "out")]) == 0
    assert_same_tensors(tmp_path / "out", short / "model")
    capsys.readouterr()
    assert main(["eval", str(step), "eval.max_length=128", "--json"]) == 0
    perplexity = json.loads(capsys.readouterr().out)["perplexity"]["perplexity"]
    assert np.log(perplexity) == pytest.approx(logged(short, "eval_loss")[-1], rel=1e-4)

    again = train(step, chats, tmp_path / "again", *settings, "trainer.max_training_steps=1")
    assert logged(again, "eval_loss")[0] == pytest.approx(logged(short, "eval_loss")[-1], rel=1e-5)
    np.testing.assert_allclose(
        model_of(again / "checkpoints/1")(IDS).logits, model_of(again / "model")(IDS).logits, atol=1e-4
    )


@pytest.mark.slow
def test_whole_weights_are_quantized_after_they_are_read(llama, chats, tmp_path):
    run = train(llama, chats, tmp_path)
    logits = [model_of(run / name, "quantization=int8")(IDS).logits for name in ("checkpoints/4", "model")]
    np.testing.assert_allclose(*logits, atol=1e-5)


def test_a_step_generates_while_its_run_goes_on_and_stays_while_it_is_read(llama, chats, tmp_path, capsys):
    first, statuses = tmp_path / "checkpoints/1", []
    reading = being_read(first)

    def read(step, _):
        if step == 3:  # The second save has waited for the first.
            reading.__enter__()
            statuses.append(main(["generate", str(first), "--prompt", "a", "--max-tokens", "2"]))

    config = run_config(llama, chats, tmp_path, EACH_STEP, "trainer.save_total_limit=2")
    elm.build_trainer(config, callbacks=[read]).train()
    reading.__exit__(None, None, None)
    assert (statuses, saved_steps(first.parent)) == ([0], [1, 3, 4])


def test_what_cannot_be_used_is_named(llama, chats, tmp_path):
    step = train(llama, chats, tmp_path / "run", "trainer.lora.rank=2") / "checkpoints/4"
    with pytest.raises(elm.CheckpointError, match=r"does not exist\. The run's checkpoints: 4"):
        elm.build_model(step.with_name("3"))
    with pytest.raises(elm.CheckpointError, match="is not the model that"):
        elm.build_model(elm.load_config(step, f"model.name_or_path={write_llama(tmp_path / 'other', seed=1)}"))
    with pytest.raises(elm.ConfigError, match="resumes that run"):
        elm.build_trainer(step)
    with pytest.raises(elm.ConfigError, match="lora differs"):
        train(step, chats, tmp_path / "new")


@pytest.mark.slow
def test_a_finished_lora_run_that_began_at_a_checkpoint_loads_its_result(llama, chats, tmp_path, no_read_back):
    settings = "trainer.lora.rank=2", "trainer.max_training_steps=1"
    step = train(llama, chats, tmp_path / "first", *settings) / "checkpoints/1"
    second = train(step, chats, tmp_path / "second", *settings)
    result = elm.build_trainer(second / "config.yaml").model
    np.testing.assert_allclose(result(IDS).logits, model_of(second / "model")(IDS).logits, atol=1e-4)
