import json

import pytest

from elm.cli import main
from elm.evaluate import Evaluation


def evaluation(rewards, prompt="q", **settings):
    samples = [{"task": "t", "prompt": f"{prompt}{n}", "scores": {"reward": x}} for n, x in enumerate(rewards)]
    return Evaluation({"t": {"reward": sum(rewards) / len(rewards)}}, settings=settings, samples=samples)


def write(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name.replace("_", ".")).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def compare(capsys, *paths):
    assert main(["compare", *map(str, paths)]) == 0
    text = capsys.readouterr().out
    assert main(["compare", *map(str, paths), "--json"]) == 0
    return json.loads(capsys.readouterr().out), text


def test_a_sweep_stands_for_its_jobs_and_a_run_for_the_step_that_it_kept(tmp_path, capsys):
    lines = '{"step": 1, "eval_loss": 2.5}\n{"step": 2, "eval_loss": 3.5}\n'
    for name, rank, best in (("a", 4, 1), ("b", 8, None)):
        config = f"trainer: {{lora: {{rank: {rank}}}, seed: 0, save_directory: {name}}}"
        write(tmp_path / name, config_yaml=config, metrics_jsonl=lines, run_json={"best_step": best})
    jobs = [{"folder": name, "settings": {}, "error": "no memory" if name == "c" else None} for name in "abc"]
    found, text = compare(capsys, write(tmp_path, sweep_json=jobs))
    assert found["settings"] == {"trainer.lora.rank": [4, 8, None]}
    assert found["metrics"] == {"step": [1, 2, None], "eval_loss": [2.5, 3.5, None]}
    assert f"{tmp_path / 'c'}  failed" in text


def test_only_evaluations_of_the_same_rows_get_an_interval(tmp_path, capsys):
    evaluation([0.0, 1.0, 2.0], model={"name_or_path": "a"}).write(tmp_path / "first")
    evaluation([0.5, 1.5, 2.5]).save(tmp_path / "second.json")
    evaluation([9.0, 9.0, 9.0], "other", model={"name_or_path": "b"}).write(tmp_path / "third")
    write(tmp_path / "old", eval_json={"t": {"reward": 4.0}})
    found, text = compare(capsys, *(tmp_path / name for name in ("first", "second.json", "third/eval.json", "old")))
    assert found["metrics"] == {"t.reward": [1, 1.5, 9, 4]}
    assert found["settings"] == {"model.name_or_path": ["a", None, "b", None]}
    ends = {"difference": 0.5, "low": pytest.approx(0.5), "high": pytest.approx(0.5), "samples": 3}
    assert found["differences"] == [{"metric": "t.reward", "entry": 1, "against": 0} | ends]
    assert "+0.5000 to +0.5000" in text


def test_pipelines_differ_by_their_stages(tmp_path, capsys):
    for name, rewards in (("a", [0.0, 2.0]), ("b", [2.0, 2.0])):
        (scores := evaluation(rewards)).write(tmp_path / name / "gate")
        settings = {"gate": {"seed": name, "model": str(tmp_path / name / "sft")}}
        stage = {"name": "gate", "metrics": scores.metrics, "status": "failed" if name == "a" else "done"}
        write(tmp_path / name, pipeline_yaml=settings, pipeline_json=[stage])
    found, text = compare(capsys, tmp_path / "a", tmp_path / "b")
    assert [entry["note"] for entry in found["entries"]] == ["failed at gate", None]
    assert (found["settings"], found["metrics"]) == ({"stages.gate.seed": ["a", "b"]}, {"gate.t.reward": [1, 2]})
    assert [(one["low"], one["high"]) for one in found["differences"]] == [(0, 2)] and "includes 0" in text


def test_the_samples_of_a_removed_file_are_moved_aside(tmp_path):
    for rewards in ([1.0], [2.0]):
        (tmp_path / "s.json").unlink(missing_ok=True)
        evaluation(rewards).save(tmp_path / "s.json")
    files = (tmp_path / name for name in ("s.samples.earlier.jsonl", "s.samples.jsonl"))
    assert [json.loads(file.read_text())["scores"]["reward"] for file in files] == [1, 2]


@pytest.mark.parametrize(
    ("name", "message"),
    [("absent", "does not exist"), (".", "holds no run"), ("a.json", "does not hold"), ("run", "cannot be read")],
)
def test_what_cannot_be_compared_is_named(tmp_path, capsys, name, message):
    write(write(tmp_path, a_json={"model": {"name": "x"}}) / "run", run_json="{")
    assert main(["compare", str(tmp_path / name)]) == 2
    assert message in capsys.readouterr().err
