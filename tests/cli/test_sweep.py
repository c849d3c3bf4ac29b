import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import pytest
import yaml

import elm
from elm.cli import main
from elm.cli.commands.train import TrainCommand
from elm.cli.sweep import JobScore, winner
from elm.cli.sweep.job import JobRecord, JobRunner, fingerprint, job_name
from tests.conftest import ONE_DEVICE
from tests.training_runs import assert_same_tensors, logged

SECRET = "sk-very-secret"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    monkeypatch.delenv("WANDB_RUN_GROUP", raising=False)
    Path("rows.jsonl").write_text("{}\n")
    Path("sft.yaml").write_text(
        "model: {name_or_path: org/model}\ndata: {train: rows.jsonl}\ntrainer: {learning_rate: 1}\n"
    )


def command(*overrides):
    return [sys.executable, "-c", "import stand_in; stand_in.main()", "sft.yaml", *overrides]


def sweep(*overrides):
    return subprocess.run(command(*overrides), capture_output=True, text=True, timeout=120, check=False)


def ranking():
    return json.loads(Path("runs/sft/sweep.json").read_text())


def starts():
    files = sorted(Path("runs/sft").glob("*/starts.jsonl"))
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


@pytest.mark.slow
def test_a_grid_is_ranked_and_a_rerun_does_only_what_is_new(tmp_path):
    done = sweep("trainer.learning_rate=0.1,0.25")
    assert done.returncode == 0, done.stderr
    assert [line.split() for line in done.stdout.splitlines()] == [
        ["rank", "eval_loss", "trainer.learning_rate", "folder"],
        ["1", "0.0025", "0.25", "learning_rate-0.25"],
        ["2", "0.0400", "0.1", "learning_rate-0.1"],
        [],
        ["Best", "model:", str(tmp_path / "runs/sft/learning_rate-0.25/model")],
    ]
    assert len({start["pid"] for start in starts()}) == 2
    assert {start["group"] for start in starts()} == {"sft"}
    assert "learning_rate-0.25" in Path("runs/sft/report.html").read_text()

    sweep("trainer.learning_rate=0.3,0.1")
    assert len(starts()) == 3
    assert [job["folder"] for job in ranking()] == ["learning_rate-0.3", "learning_rate-0.1"]

    Path("rows.jsonl").write_text("{}\n{}\n")
    sweep("trainer.learning_rate=choice(0.1)")
    assert len(starts()) == 4, "a job whose data changed is handed to the trainer again"


@pytest.mark.slow
def test_failed_jobs_do_not_end_the_others():
    done = sweep("trainer.seed=range(0,4)")
    assert done.returncode == 1
    assert {job["folder"]: job["error"] for job in ranking()} == {
        "seed-0": None,
        "seed-1": "rows.jsonl:3 has no output.",
        "seed-2": "RuntimeError: a bug",
        "seed-3": "Its process was killed by signal 9.",
    }
    assert done.stdout.rstrip().endswith("seed-0/model")


def test_sigterm_lets_the_job_save_and_starts_no_other():
    process = subprocess.Popen(command("trainer.seed=4,5"), stderr=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    while not Path("runs/sft/seed-4/starts.jsonl").exists():
        assert process.poll() is None
        time.sleep(0.05)
    process.send_signal(signal.SIGTERM)
    _, errors = process.communicate(timeout=30)
    assert process.returncode == 1 and "Traceback" not in errors
    assert Path("runs/sft/seed-4/saved").exists() and not Path("runs/sft/seed-5").exists()
    with pytest.raises(elm.ConfigError, match="has not finished"):
        elm.build_model("sft.yaml")


@pytest.mark.slow
def test_joblib_launcher_with_a_sweep_of_presets():
    done = sweep("hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "quantization=glob(n*)", "model.revision=1.10")
    assert done.returncode == 0, done.stderr
    saved = [yaml.safe_load(path.read_text()) for path in sorted(Path("runs/sft").glob("*/config.yaml"))]
    assert [(one["quantization"]["dtype"], one["model"]["revision"]) for one in saved] == [
        ("nf4", "1.10"),
        ("none", "1.10"),
    ]


@pytest.mark.slow
def test_submitit_launcher_saves_no_secret():
    done = sweep("hydra/launcher=submitit_local", "model.revision=1.10,main", f"inference.api_key={SECRET}")
    assert done.returncode == 0, done.stderr
    assert {job["settings"]["model.revision"] for job in ranking()} == {"'1.10'", "main"}
    assert list(Path("runs/sft/.submitit").rglob("*.pkl"))
    assert SECRET not in done.stdout + done.stderr
    for path in Path("runs").rglob("*"):
        assert SECRET not in str(path) and (path.is_dir() or SECRET.encode() not in path.read_bytes())


@pytest.mark.slow
def test_optuna_from_the_file_gets_the_losses_and_a_rerun_repeats_no_trial():
    with Path("sft.yaml").open("a") as file:
        file.write(
            "defaults:\n  - override hydra/sweeper: optuna\n"
            "hydra:\n  sweeper:\n    n_trials: 2\n    params:\n"
            "      trainer.learning_rate: tag(log, interval(1e-2, 1))\n"
        )
    done = sweep()
    assert done.returncode == 0, done.stderr
    found = yaml.safe_load(Path("runs/sft/optimization_results.yaml").read_text())
    rate = found["best_params"]["trainer.learning_rate"]
    assert len(starts()) == 2
    assert found["best_value"] == pytest.approx((rate - 0.3) ** 2) == ranking()[0]["value"]
    assert sweep().returncode == 0
    assert len(starts()) == 2


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["loader.dtype=bf16,bf61", "trainer.seed=1,-1"], ["Did you mean bf16?", "trainer.seed takes", "No job"]),
        (["trainer.seed=range(0,1000000000)"], ["limit of 10,000 jobs"]),
        (["trainer.learning_rate=interval(0,1)"], ["hydra/sweeper=optuna"]),
        (["trainer.learning_rte=interval(0,1)", "hydra/sweeper=optuna"], ["Did you mean learning_rate?"]),
        (["trainer.save_directory=a,b"], ["different folders"]),
        (["hydra/launcher=joblb"], ["no hydra/launcher/joblb", "joblib"]),
        (["hydra.sweeper.n_trails=3"], ["n_trails"]),
        ([f"inference={{api_key:{SECRET}}}"], ["holds a secret"]),
    ],
)
def test_a_faulty_sweep_is_refused_before_any_job(overrides, expected, capsys):
    assert main(["train", "-m", "sft.yaml", *overrides]) == 2
    errors = capsys.readouterr().err
    assert all(words in errors for words in expected), errors
    assert SECRET not in errors and not Path("runs").exists()


def test_job_names_are_safe_and_distinct():
    values = ["a/b", "a-b", "a b", "../..", "'é'", "'è'", "x" * 300, "x" * 301, "[1,2]"]
    names = [job_name([f"data.train={value}"]) for value in values]
    assert len(set(names)) == len(values)
    assert all(len(name) < 140 and not set(name) & set("/=, '") for name in names)
    assert job_name(["b=1", "a.c=2"]) == job_name(["a.c=2", "b=1"]) == "c-2_b-1"


def test_overrides_of_one_mapping_are_joined_as_in_a_single_run():
    done = sweep("data.columns={prompt:q}", "data.columns={completion:a}", "trainer.seed=9", "trainer.seed=choice(0)")
    assert done.returncode == 0, done.stderr
    config = yaml.safe_load(Path("runs/sft/seed-0/config.yaml").read_text())
    assert (config["data"]["columns"], config["trainer"]["seed"]) == ({"prompt": "q", "completion": "a"}, 0)


def test_optuna_keeps_its_study_in_sqlite():
    study = "hydra/sweeper=optuna", "hydra.sweeper.storage=sqlite:///x.db", "hydra.sweeper.study_name=rates"
    for _ in range(2):
        done = sweep(*study, "hydra.sweeper.n_trials=1", "trainer.learning_rate=interval(0.1,1)")
        assert done.returncode == 0, done.stderr
    with closing(sqlite3.connect("x.db")) as database:
        stored = [value for (value,) in database.execute("select value from trial_values order by trial_id")]
    assert len(stored) == 2 and stored[1] == pytest.approx(ranking()[0]["value"])


@pytest.mark.parametrize("function", ["rewards.py:score", "rewards:score", "package.rewards:score"])
def test_an_edited_reward_function_or_a_file_in_a_subfolder_changes_a_jobs_fingerprint(function):
    source, nested = (
        Path(function.partition(":")[0].removesuffix(".py").replace(".", "/") + ".py"),
        Path("data/a/b.jsonl"),
    )
    for file in (source, nested):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("1")
    settings = "trainer.trainer_type=grpo", f"trainer.rewards=[{{function: '{function}'}}]", "data.train=data"
    seen = [fingerprint(elm.load_config("sft.yaml", *settings)) for _ in range(2)]
    for file in (source, nested):
        file.write_text("22")
        seen.append(fingerprint(elm.load_config("sft.yaml", *settings)))
    assert seen[0] == seen[1] and len(set(seen)) == 3


def test_the_winner_has_the_highest_reward_and_none_wins_across_metrics():
    def job(name, *score):
        return JobRecord(name, (), "launch", score=JobScore(*score))

    jobs = [job("a", "eval_reward", 0.86, True), job("b", "eval_reward", 1.0, True), JobRecord("c", (), "launch")]
    assert winner(jobs).name == "b"
    assert winner([*jobs, job("tied", "eval_reward", 1.0, True, None, 0.5)]).name == "tied"
    assert winner([*jobs, job("d", "eval_loss", 0.1)]) is None


@pytest.mark.slow
def test_a_grpo_job_is_scored_by_its_best_reward(llama, tmp_path, one_device):
    Path("rows.jsonl").write_text("".join(json.dumps({"prompt": f"Say {n}"}) + "\n" for n in range(8)))
    trainer = "trainer_type: grpo, num_generations: 2, total_batch_size: 4, max_completion_length: 4, "
    trainer += "max_training_steps: 2, evaluation_steps: 1, keep_best: eval_reward, rewards: [{regex: '[a-f]'}]"
    settings = [f"model.name_or_path={llama}", f"trainer={{{trainer}}}", "data.eval=0.5"]
    score = TrainCommand("sft.yaml").run(settings, tmp_path / "job")
    assert (score.metric, score.cost) == ("eval_reward", -max(logged(tmp_path / "job", "eval_reward")[1:]))


@pytest.mark.slow
def test_only_the_winner_of_a_lora_sweep_is_merged_and_the_config_means_it(llama, chats, one_device):
    config = {
        "model": {"name_or_path": str(llama)},
        "data": {"train": str(chats), "eval": 0.25},
        "loader": {"dtype": "fp32"},
    }
    Path("sft.yaml").write_text(json.dumps(config | {"trainer": {"lora": {"rank": 2}, "max_length": 64}}))
    words = [sys.executable, "-m", "elm", "train", "sft.yaml", "-m", "trainer.learning_rate=0,0.003"]
    done = subprocess.run(words, env=ONE_DEVICE, capture_output=True, text=True, check=True)
    best = Path("runs/sft/learning_rate-0.003/model").absolute()
    assert done.stdout.rstrip().endswith(f"Best model: {best}")
    assert [Path(job["model"]).name for job in ranking()] == ["model", "adapter"]
    assert [path.absolute() for path in Path("runs/sft").glob("*/model")] == [best]
    assert main(["export", "sft.yaml", "--out", "out"]) == 0
    assert_same_tensors(Path("out"), best)
    again = subprocess.run(words, env=ONE_DEVICE, capture_output=True, text=True, check=True)
    assert again.stdout == done.stdout and "starts" not in again.stderr
    Path("sft.yaml").write_text(json.dumps(config | {"model": {"name_or_path": "org/other"}}))
    with pytest.raises(elm.ConfigError, match="is not the one that the run"):
        elm.build_model("sft.yaml")


def test_a_sweep_does_not_overwrite_a_report_of_the_users(capsys):
    Path("runs/sft").mkdir(parents=True)
    Path("runs/sft/report.html").write_text("mine")
    assert main(["train", "-m", "sft.yaml", "trainer.seed=1,2"]) == 2
    assert "holds a report.html that no sweep wrote" in capsys.readouterr().err


@pytest.mark.parametrize(("is_serial", "expected"), [(True, None), (False, "false")])
def test_jobs_side_by_side_do_not_preallocate_a_card(tmp_path, monkeypatch, is_serial, expected):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    record = JobRecord("job", (), "launch")
    record.write(tmp_path)
    with patch("subprocess.Popen") as start, (tmp_path / "lock").open("w") as lock:
        JobRunner(None, (), tmp_path, "launch", is_serial)._spawn(None, record, lock)
    assert start.call_args.kwargs["env"].get("XLA_PYTHON_CLIENT_PREALLOCATE") == expected
