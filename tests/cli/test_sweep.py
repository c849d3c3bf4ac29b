import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

from elm.cli import main
from elm.cli.sweep.job import job_name

SECRET = "sk-very-secret"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    monkeypatch.delenv("WANDB_RUN_GROUP", raising=False)
    Path("rows.jsonl").write_text("{}\n")
    Path("sft.yaml").write_text("model: {name_or_path: org/model}\ndata: {train: rows.jsonl}\n")


def command(*overrides):
    return [sys.executable, "-c", "import stand_in; stand_in.main()", "sft.yaml", *overrides]


def sweep(*overrides):
    return subprocess.run(command(*overrides), capture_output=True, text=True, timeout=120, check=False)


def ranking():
    return json.loads(Path("runs/sft/sweep.json").read_text())


def starts():
    files = sorted(Path("runs/sft").glob("*/starts.jsonl"))
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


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


def test_joblib_launcher_with_a_sweep_of_presets():
    done = sweep("hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "quantization=glob(n*)", "model.revision=1.10")
    assert done.returncode == 0, done.stderr
    saved = [yaml.safe_load(path.read_text()) for path in sorted(Path("runs/sft").glob("*/config.yaml"))]
    assert [(one["quantization"]["dtype"], one["model"]["revision"]) for one in saved] == [
        ("nf4", "1.10"),
        ("none", "1.10"),
    ]


def test_submitit_launcher_saves_no_secret():
    done = sweep("hydra/launcher=submitit_local", "model.revision=1.10,main", f"inference.api_key={SECRET}")
    assert done.returncode == 0, done.stderr
    assert {job["settings"]["model.revision"] for job in ranking()} == {"'1.10'", "main"}
    assert list(Path("runs/sft/.submitit").rglob("*.pkl"))
    assert SECRET not in done.stdout + done.stderr
    for path in Path("runs").rglob("*"):
        assert SECRET not in str(path) and (path.is_dir() or SECRET.encode() not in path.read_bytes())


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
