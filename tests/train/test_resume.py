import os
import random
import resource
import shutil
import signal
import time

import numpy as np
import pytest

import elm
from elm.runs.folder import RunDirectory
from tests.checkpoints import write_chats, write_llama
from tests.training_runs import assert_same_tensors, logged, run_config, start, tensors, train, wait_for_step

pytestmark = pytest.mark.usefixtures("one_device")


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_a_run_that_is_stopped_and_killed_ends_like_an_unbroken_one(llama, chats, tmp_path):
    # bf16 weights bring in the random state. With a save at every step, a kill falls in the middle of one.
    settings = "trainer.max_training_steps=24", "loader.param_dtype=bf16"
    unbroken = train(llama, chats, tmp_path / "unbroken", *settings)
    config = run_config(llama, chats, out := tmp_path / "broken", *settings, "trainer.save_steps=1")
    chance = random.Random(0)
    for step, number in [(3, signal.SIGTERM), (9, signal.SIGKILL), (16, signal.SIGKILL)]:
        process = start(config, tmp_path)
        wait_for_step(process, out, step)
        time.sleep(chance.uniform(0, 0.03))
        process.send_signal(number)
        assert "Traceback" not in process.communicate()[1]
    elm.build_trainer(config).train()
    for name in ("step", "loss", "learning_rate", "grad_norm"):
        assert logged(out, name) == logged(unbroken, name)
    assert_same_tensors(out / "model", unbroken / "model")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_first(llama, chats, tmp_path, monkeypatch, number):
    monkeypatch.setattr(
        "elm.train.monitor.Monitor.show", lambda _, step, *__: step == 3 and os.kill(os.getpid(), number)
    )
    with pytest.raises(KeyboardInterrupt):
        train(llama, chats, tmp_path, "trainer.log_steps=10")
    assert RunDirectory(tmp_path).saved_step == 3
    assert elm.build_trainer(run_config(llama, chats, tmp_path, "trainer.max_training_steps=3")).train().step == 3


def test_a_finished_run_does_nothing_and_more_steps_extend_it(llama, chats, tmp_path):
    out = train(llama, chats, tmp_path / "run", "trainer.scheduler=constant")
    before = snapshot(out)
    again = elm.build_trainer(out / "config.yaml")
    assert again.train().step == 4
    np.testing.assert_array_equal(again.model.head.weight.get_value(), tensors(out / "model")["lm_head.weight"])
    assert snapshot(out) == before
    longer = "trainer.scheduler=constant", "trainer.max_training_steps=7"
    assert_same_tensors(
        train(llama, chats, out, *longer) / "model", train(llama, chats, tmp_path / "7", *longer) / "model"
    )


def test_a_different_run_is_refused_with_what_differs(llama, chats, tmp_path):
    before = snapshot(out := train(llama, chats, tmp_path / "run"))
    for model, data, overrides, message in [
        (write_llama(tmp_path / "other", seed=1), chats, [], "content of model has changed"),
        (llama, write_chats(tmp_path / "other.jsonl", seed=1), [], "content of data.train has changed"),
        (llama, chats, ["trainer.learning_rate=0.1"], "trainer.learning_rate was 0.003 and is now 0.1"),
        (llama, chats, ["trainer.lora.rank=2"], "trainer.lora was null"),
    ]:
        with pytest.raises(elm.ConfigError, match=message):
            train(model, data, out, *overrides)
    assert snapshot(out) == before
    moved = shutil.copytree(llama, tmp_path / "moved")
    assert logged(train(moved, chats, out, "trainer.max_training_steps=5"), "step")[-1] == 5


def test_a_folder_of_other_things_or_in_use_is_left_alone(llama, chats, tmp_path):
    with RunDirectory(tmp_path).claimed(), pytest.raises(elm.ConfigError, match="in use"):
        train(llama, chats, tmp_path)
    write_llama(tmp_path / "model")
    with pytest.raises(elm.ConfigError, match="would overwrite"):
        train(llama, chats, tmp_path)
    for name in ("run.json", "samples.json"):
        (folder := tmp_path / f"with-{name}").mkdir()
        (folder / name).write_text('{"mine": 1}')
        with pytest.raises(elm.ConfigError, match=f"holds a {name} that no run of elm wrote"):
            train(llama, chats, folder)


def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(llama, chats, tmp_path, monkeypatch):
    monkeypatch.setattr("elm.train.schedule.Schedule.learning_rate", lambda _, step: 1e-3 if step < 2 else float("nan"))
    for save_steps, cause in [(2, "loss became nan at step 4"), (1, "NaN or infinite at step 3")]:
        with pytest.raises(elm.TrainingError, match=cause):
            train(llama, chats, tmp_path, f"trainer.save_steps={save_steps}", "trainer.save_total_limit=1")
        assert RunDirectory(tmp_path).saved_step == 2


@pytest.mark.slow
def test_a_failed_write_stops_the_run_and_keeps_the_last_good_checkpoint(llama, chats, tmp_path):
    out = train(llama, chats, tmp_path / "run", "trainer.save_total_limit=1")
    config = run_config(llama, chats, out, "trainer.save_total_limit=1", "trainer.max_training_steps=6")
    process = start(config, tmp_path)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (20_000, 20_000))
    message = process.communicate()[1]
    assert process.returncode == 2, message
    assert "Could not save a checkpoint" in message
    assert "Traceback" not in message
    assert elm.build_trainer(config).train().step == 6
    assert logged(out, "step") == [1, 2, 3, 4, 5, 6]
