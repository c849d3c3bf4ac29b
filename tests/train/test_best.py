import random
import shutil
import signal
import time

import numpy as np
import pytest

import elm
from elm.config import TrainerConfig
from elm.runs.steps import saved_steps
from elm.train.best import BestTracker, is_higher_better, run_score
from tests.checkpoints import write_chats
from tests.training_runs import assert_same_tensors, logged, run_config, start, train, wait_for_step

pytestmark = pytest.mark.usefixtures("one_device")
# Two rows are soon learned by heart, and the held-out loss then rises.
OVERFIT = "trainer={learning_rate: 0.02, scheduler: constant, max_training_steps: 60, evaluation_steps: 2}"
BEST = "trainer={keep_best: eval_loss, early_stopping_patience: 4, save_total_limit: 1}"


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    return write_chats(tmp_path_factory.mktemp("few") / "few.jsonl", count=2, seed=5)


@pytest.mark.slow
def test_a_run_stops_early_and_exports_its_best_step(llama, few, chats, tmp_path, capsys):
    config = run_config(llama, few, out := tmp_path / "run", OVERFIT, BEST, f"data.eval={chats}")
    trainer = elm.build_trainer(config)
    before = trainer.evaluate()
    result = trainer.train()
    losses = logged(out, "eval_loss")
    best = 2 * (1 + int(np.argmin(losses[1:])))
    assert (result.best_step, result.step, result.eval_loss) == (best, best + 8, min(losses[1:]))
    assert saved_steps(out / "checkpoints") == [best, best + 8]
    assert (before, trainer.evaluate()) == ({"eval_loss": losses[0]}, {"eval_loss": result.eval_loss})
    shorter = train(
        llama, few, tmp_path / "short", OVERFIT, f"trainer.max_training_steps={best}", "trainer.evaluation_steps=null"
    )
    assert_same_tensors(out / "model", shorter / "model")
    assert f"at step {best}, which is kept" in (out / "report.html").read_text()

    assert elm.build_trainer(config).train() == result
    shutil.rmtree(out / "model")
    assert elm.build_trainer(config).train() == result
    assert_same_tensors(out / "model", shorter / "model")
    patient = elm.load_config(config, "trainer.early_stopping_patience=5")
    shutil.rmtree(out / "checkpoints" / str(best))
    assert elm.build_trainer(patient).train().step == best + 10
    assert "whose checkpoint is damaged or has gone" in " ".join(capsys.readouterr().err.split())


@pytest.mark.slow
def test_such_a_run_with_dropout_ends_the_same_if_it_is_killed(llama, few, chats, tmp_path):
    settings = (
        OVERFIT,
        BEST,
        f"data.eval={chats}",
        "trainer.lora={rank: 4, dropout: 0.2}",
        "trainer.optimizer=adamw_8bit",
    )
    whole = elm.build_trainer(run_config(llama, few, tmp_path / "whole", *settings)).train()
    assert whole.step < 60
    config = run_config(llama, few, out := tmp_path / "broken", *settings)
    chance = random.Random(0)
    for step in (whole.best_step, whole.step):
        process = start(config, tmp_path)
        wait_for_step(process, out, step)
        time.sleep(chance.uniform(0, 0.3))
        process.send_signal(signal.SIGKILL)
        process.communicate()
    result = elm.build_trainer(config).train()
    assert (result.step, result.best_step) == (whole.step, whole.best_step)
    for name in ("step", "loss", "eval_loss"):
        assert logged(out, name) == logged(whole.directory, name)
    assert_same_tensors(out / "model", whole.directory / "model")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["trainer.keep_best=eval_loss"], "no data.eval"),
        (["trainer.early_stopping_patience=2"], "no data.eval"),
        (["trainer.keep_best=eval_f1", "data.eval=0.2"], "can use eval_loss"),
        (["trainer={warmup_ratio: 0.1, warmup_steps: 2}"], "both set"),
        (["trainer={optimizer: lion, adam_beta2: 0.9}"], "no use in lion"),
    ],
)
def test_settings_that_cannot_work_are_refused(llama, chats, tmp_path, settings, message):
    with pytest.raises(elm.ConfigError, match=message):
        elm.build_trainer(run_config(llama, chats, tmp_path, *settings))


@pytest.mark.parametrize(
    ("settings", "evaluates", "expected"),
    [
        ({}, True, ("eval_loss", 0.7, False)),
        ({}, False, ("loss", 0.5, False)),
        ({"trainer_type": "grpo"}, True, ("eval_reward", 0.8, True)),
        ({"trainer_type": "grpo"}, False, ("reward", 0.9, True)),
        *(({"trainer_type": kind}, True, ("eval_accuracy", 0.6, True)) for kind in ("dpo", "kto", "orpo", "reward")),
        ({"trainer_type": "dpo"}, False, ("accuracy", 0.75, True)),
        ({"trainer_type": "dpo", "keep_best": "eval_loss"}, True, ("eval_loss", 0.7, False)),
    ],
)
def test_a_run_is_scored_by_a_metric_that_compares_across_jobs(settings, evaluates, expected):
    last = {"loss": 0.5, "reward": 0.9, "accuracy": 0.75}
    last |= {"eval_loss": 0.7, "eval_reward": 0.8, "eval_accuracy": 0.6} if evaluates else {}
    config, lines = TrainerConfig(**settings), [{"step": 1} | dict.fromkeys(last, 9), {"step": 2} | last]
    assert run_score(config, lines) == expected
    assert run_score(config, []) is None
    assert not evaluates or BestTracker(config).metric == expected[0]


def test_grpo_stops_early_by_its_reward_and_not_by_its_loss():
    lines = [{"step": step, "eval_loss": 1e-9 * step, "eval_reward": 0.1 * step} for step in range(4)]
    best = BestTracker(TrainerConfig(trainer_type="grpo", early_stopping_patience=1), lines)
    assert best.step == 3 and not best.is_out_of_patience


def test_training_and_evaluation_agree_on_which_way_a_metric_is_better():
    assert not any(map(is_higher_better, ["eval_loss", "eval_mae", "mae", "cer", "perplexity", "ter,strip"]))
    assert all(map(is_higher_better, ["eval_accuracy", "reward", "exact_match,strict-match"]))
