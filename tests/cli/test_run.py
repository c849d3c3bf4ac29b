"""Sweeps over pipelines, pruning, `--restart`, and what `elm validate` refuses."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import elm
from elm.cli import main
from elm.cli.commands.eval import EvalCommand
from elm.cli.sweep.pruning import PARTS, should_prune
from elm.config.schema.run import SweepConfig
from tests.conftest import ONE_DEVICE
from tests.pipelines import STAGES, TRAINER, model_of, only, statuses, write_pipeline, write_project
from tests.training_runs import logged


@pytest.fixture(autouse=True)
def project(one_device, llama, tmp_path, monkeypatch):
    monkeypatch.chdir(write_project(tmp_path, llama))
    plain = {"model": {"name_or_path": "base"}, "loader": {"dtype": "fp32"}, "data": {"train": "chats.jsonl"}}
    Path("sft.yaml").write_text(yaml.safe_dump(plain | {"trainer": TRAINER}))


def command(*words):
    done = subprocess.run([sys.executable, "-m", "elm", *words], env=ONE_DEVICE, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def ranking(name):
    return json.loads(Path(f"runs/{name}/sweep.json").read_text())


@pytest.mark.slow
@pytest.mark.exhaustive_except("basic")
@pytest.mark.parametrize("launcher", ["basic", "joblib"])
def test_the_jobs_of_a_sweep_share_the_earlier_stages(launcher):
    tuned = STAGES["sft"] | {"model": model_of("sft")}
    gate = STAGES["gate"] | {"model": model_of("tuned")}
    write_pipeline("p.yaml", only("sft") | {"tuned": tuned, "gate": gate, "api": {"run": "serve"}})
    words = [
        "run",
        "p.yaml",
        "-m",
        "stages.tuned.trainer.learning_rate=1e-5,1e-4,3e-3,30",
        f"hydra/launcher={launcher}",
    ]
    done = command(*words)
    jobs = ranking("p")
    stages = [json.loads(Path("runs/p", job["folder"], "pipeline.json").read_text()) for job in jobs]
    assert sorted(statuses(entries)["sft"] for entries in stages) == ["cached", "cached", "cached", "done"]
    assert [job["folder"] for job in jobs] == [f"learning_rate-{rate}" for rate in (0.003, 0.0001, 1e-05, 30)]
    assert jobs[0]["metric"] == "gate.perplexity.perplexity" and "gate" in jobs[3]["error"]
    assert jobs[0]["value"] == stages[0][2]["metrics"]["perplexity.perplexity"]
    best = str(Path("runs/p/learning_rate-0.003/tuned/model").absolute())
    assert best in done.stdout and elm.load_config("runs/p").model.name_or_path == best
    command(*words)
    assert all(now["seconds"] >= then["seconds"] for now, then in zip(ranking("p"), jobs, strict=True))
    again = command(*words, "sweep={metric: tuned.loss, direction: max}")
    assert "runs, since" not in again.stderr and ranking("p")[0]["folder"] == "learning_rate-1e-05"
    assert set(statuses(elm.run("p.yaml", "stages.tuned.trainer.learning_rate=3e-3", until="gate")).values()) == {
        "cached",
        "skipped",
    }


@pytest.mark.slow
@pytest.mark.exhaustive_except("train-median")
@pytest.mark.parametrize(("kind", "pruner"), [("train", "median"), ("run", "halving")])
def test_a_hopeless_job_is_pruned_and_the_others_train_as_without_a_pruner(kind, pruner):
    write_pipeline("p.yaml", only("sft"), data={"eval": "chats.jsonl"})
    name, run = ("sft", "") if kind == "train" else ("p", "sft")
    settings = [f"{name}.yaml", "data.eval=chats.jsonl", "trainer.max_training_steps=16"]
    words = [kind, *settings, "-m", "trainer.learning_rate=1e-3,1e-7,3e-3", f"sweep.pruner={pruner}"]
    assert "pruned" in command(*words).stdout
    assert [(job["folder"][14:], job["pruned"]) for job in ranking(name)] == [
        ("0.003", False),
        ("0.001", False),
        ("1e-07", True),
    ]
    assert "at step 4 of 16" in ranking(name)[2]["error"]
    assert not Path(f"runs/{name}/learning_rate-1e-07", run, "model").exists()
    command(kind, *settings, "trainer.save_directory=alone")
    weights = [Path(folder, run, "model/model.safetensors") for folder in ("alone", f"runs/{name}/learning_rate-0.003")]
    assert weights[0].read_bytes() == weights[1].read_bytes()
    assert "1e-07 starts" not in command(*words).stderr


def test_the_pruners_rules():
    others = [{2: cost, 3: cost, 4: cost, PARTS: 0.0} for cost in (1.0, 2.0, 3.0, 4.0)]
    assert [should_prune("median", others, {2: cost}) for cost in (2.4, 2.6)] == [False, True]
    # Of five at the first rung, the best two go on. Between rungs none is stopped.
    assert [should_prune("halving", others, {2: cost}) for cost in (1.9, 2.1)] == [False, True]
    assert not should_prune("halving", others, {2: 0.5, 3: 9.0})
    assert not should_prune("median", [], {2: 9.0}) and not should_prune("halving", [], {2: 9.0})


def test_a_misspelt_metric_stops_a_sweep_before_its_first_job(capsys):
    assert main(["run", "p.yaml", "-m", "trainer.seed=1,2", "sweep.metric=gaet.perplexity.perplexity"]) == 2
    assert "Did you mean gate" in capsys.readouterr().err and not Path("runs").exists()
    for words in (
        ["run", "p.yaml", "sweep.metric=gate.perplexity.token"],
        ["eval", "sft.yaml", "sweep.metric=perplexity.token"],
    ):
        assert main([*words, "-m", "trainer.seed=1,2"]) == 2
        assert "Did you mean tokens" in capsys.readouterr().err and not Path("runs").exists()


def test_an_evaluation_is_not_ranked_by_the_sweep_of_a_training_config():
    Path("sft.yaml").write_text(Path("sft.yaml").read_text() + "sweep: {metric: loss, direction: max, pruner: median}")
    load = EvalCommand("sft.yaml", base=True).load
    assert load([]).sweep == SweepConfig() and load(["sweep.direction=min"]).sweep == SweepConfig(direction="min")
    with pytest.raises(elm.ConfigError, match="does not train"):
        load(["sweep.pruner=halving"])


@pytest.mark.slow
def test_evaluations_are_ranked_by_the_chosen_metric():
    command(
        "eval",
        "base",
        "data.eval=chats.jsonl",
        "-m",
        "eval.max_length=36,128",
        "sweep={metric: perplexity.tokens, direction: min}",
    )
    jobs = json.loads(next(Path("runs").glob("*-eval/sweep.json")).read_text())
    assert [job["folder"] for job in jobs] == ["max_length-36", "max_length-128"]
    scores = json.loads(next(Path("runs").glob("*-eval/max_length-36/eval.json")).read_text())
    assert (jobs[0]["metric"], jobs[0]["value"]) == ("perplexity.tokens", scores["perplexity"]["tokens"])


def test_restart_moves_the_run_aside_and_leaves_the_users_files(capsys):
    assert main(["train", "sft.yaml"]) == 0
    first = logged(Path("runs/sft"))
    Path("runs/sft/notes.txt").write_text("Mine.")
    for command in ("train", "validate"):
        assert main([command, "sft.yaml", "trainer.learning_rate=1e-5"]) == 2
        assert "elm train --restart" in capsys.readouterr().err
    for refused in ("data.train=absent.jsonl", "model.name_or_path=runs/sft"):
        assert main(["train", "sft.yaml", "--restart", refused]) == 2 and logged(Path("runs/sft")) == first
    assert main(["train", "sft.yaml", "trainer.learning_rate=1e-5", "--restart"]) == 0
    assert logged(Path("runs/sft/earlier/run-1")) == first != logged(Path("runs/sft"))
    assert Path("runs/sft/notes.txt").exists()
    assert elm.load_config("runs/sft/earlier/run-1").trainer.learning_rate == 3e-3


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["data.train=absent.jsonl"], "absent.jsonl"),
        (["data.train=questions.jsonl"], "questions.jsonl:1"),
        (["trainer.trainer_type=distillation"], "teacher_model"),
        (["trainer={trainer_type: grpo, num_generations: 2, max_completion_length: 8}"], "trainer.rewards is empty"),
        (
            [
                "trainer={trainer_type: grpo, num_generations: 2, max_completion_length: 8}",
                "trainer.rewards=[{function: 'columns.py:f'}]",
            ],
            "takes level",
        ),
        (["trainer.keep_best=eval_loss"], "no data.eval"),
        (["quantization=nf4"], "packed weights cannot train"),
    ],
)
def test_validate_refuses_what_train_would(overrides, expected, capsys):
    Path("columns.py").write_text("def f(completions, level):\n    return level\n")
    for command in ("train", "validate"):
        assert main([command, "sft.yaml", *overrides]) == 2 and expected in capsys.readouterr().err
    assert main(["validate", "sft.yaml", "--quick", *overrides]) == 0


def test_validate_leaves_the_mesh_and_a_download_to_plan(capsys):
    assert main(["validate", "sft.yaml", "sharding.axis_dims=[1,64,1,4,1]"]) == 0
    assert main(["validate", "sft.yaml", "model.name_or_path=org/absent"]) == 0
    assert "org/absent is not on this machine" in capsys.readouterr().err and not Path("runs").exists()


def test_actions_run_twice_and_a_longer_run_replaces_only_elms_own_scores():
    actions = ["train", {"eval": {"output_path": "scores.json"}}]
    config = yaml.safe_load(Path("sft.yaml").read_text()) | {"actions": actions}
    Path("sft.yaml").write_text(yaml.safe_dump(config))
    settings = ["sft.yaml", "data.eval=chats.jsonl"]
    assert statuses(elm.run(*settings)) == {"train": "done", "eval": "done"} and Path("runs/sft/model").is_dir()
    first = Path("scores.json").read_text()
    assert statuses(elm.run(*settings)) == {"train": "cached", "eval": "cached"}
    elm.run(*settings, "trainer.max_training_steps=5")
    assert Path("scores.json").read_text() != first and logged(Path("runs/sft"), "step")[-1] == 5
    Path("scores.json").write_text("Mine.")
    with pytest.raises(elm.CheckpointError, match="already exists"):
        elm.run(*settings)
