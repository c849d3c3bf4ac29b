import gc
import json
import os
import random
import shutil
import subprocess
import sys
import time
from contextlib import chdir
from pathlib import Path

import jax
import pytest
import yaml

import elm
from elm.cli import main
from elm.pipeline.store import Store
from elm.runs.result import with_meant_model
from tests.conftest import ONE_DEVICE
from tests.hosts import running_hosts
from tests.pictures import noise
from tests.pipelines import (
    STAGES,
    TRAINER,
    model_of,
    results_in,
    statuses,
    write_pipeline,
    write_project,
)

RUN = [sys.executable, "-m", "elm", "run", "p.yaml"]


@pytest.fixture(scope="module", autouse=True)
def a_laptop():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("elm.parallel.mesh.all_devices", lambda: jax.devices()[:1])
        yield


@pytest.fixture(scope="module")
def finished(a_laptop, llama, tmp_path_factory):
    folder = write_project(tmp_path_factory.mktemp("finished"), llama)
    with chdir(folder):
        assert set(statuses(elm.run("p.yaml")).values()) == {"done"}
    return folder


@pytest.fixture
def project(finished, tmp_path, monkeypatch):
    """A copy, so each test also shows that a project can move."""
    monkeypatch.chdir(shutil.copytree(finished, tmp_path / "project"))


def ran(*overrides, **options):
    return [name for name, status in statuses(elm.run("p.yaml", *overrides, **options)).items() if status == "done"]


def would_run(capsys, *overrides):
    assert main(["plan", "p.yaml", "--json", *overrides]) == 0
    return {stage["name"]: stage["reason"] for stage in json.loads(capsys.readouterr().out) if stage["runs"]}


def test_the_result_is_that_of_the_same_commands_by_hand(project):
    top = {"model": {"name_or_path": "base"}, "loader": {"dtype": "fp32"}, "trainer": TRAINER}
    Path("hand.yaml").write_text(yaml.safe_dump(top))
    pairs = "data.train=runs/p/kept/rows.jsonl", "trainer.trainer_type=dpo", "trainer.learning_rate=1e-4"
    models = [{"model": f"hand/{name}", "parameters": {"weight": 1}} for name in ("sft", "dpo")]
    Path("soup.yaml").write_text(yaml.safe_dump({"merge_method": "linear", "models": models}))
    for words in [
        ["train", "hand.yaml", "data.train=chats.jsonl", "trainer.lora.rank=4", "trainer.save_directory=hand/sft"],
        ["train", "hand.yaml", "model.name_or_path=hand/sft", *pairs, "trainer.save_directory=hand/dpo"],
        ["merge", "soup.yaml", "--out", "hand/soup"],
        [
            "export",
            "hand/soup",
            "loader.dtype=fp32",
            "quantization={dtype: int8, block_size: 16}",
            "--out",
            "hand/small",
        ],
        ["eval", "hand/small", "loader.dtype=fp32", "data.eval=chats.jsonl", "--out", "scores.json"],
    ]:
        assert main(words) == 0, words
    by_hand, by_stages = results_in(Path("hand")), results_in(Path("runs/p"))
    assert len(by_hand) == 4 and [name for name in by_hand if by_hand[name] != by_stages[name]] == []
    perplexity = json.loads(Path("scores.json").read_text())["perplexity"]["perplexity"]
    assert elm.run("p.yaml")[-1]["metrics"]["perplexity.perplexity"] == perplexity


def test_a_rerun_does_nothing_and_imports_nothing_heavy(project):
    done = subprocess.run([sys.executable, "-X", "importtime", *RUN[1:]], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert set(statuses().values()) == {"cached"} and not imported & {"jax", "transformers", "huggingface_hub"}
    assert all(Path(entry["output"]).is_relative_to(Path.cwd()) for entry in elm.run(elm.load_config("p.yaml")))


def test_paths_the_mesh_logging_and_written_out_defaults_do_not_count(project):
    Path("chats.jsonl").rename("renamed.jsonl")
    Path("base").rename("other")
    Path("runs/p/small/README.md").write_text("My own card.")
    Path("runs/p/sft/model/LICENSE").write_text("My own terms.")
    moved = "stages.sft.data.train=renamed.jsonl", "stages.gate.data.eval=renamed.jsonl", "model.name_or_path=other"
    free = "sharding=dp", "trainer.log_steps=2", "trainer.report_to=[tensorboard]", "trainer.save_steps=9"
    assert ran(*moved, *free, "stages.dpo.trainer.beta=0.1", "trainer.seed=42") == []


def test_a_changed_stage_runs_again_with_its_dependents_and_the_earlier_result_returns(project, capsys):
    before = results_in(Path("runs/p"))
    reasons = would_run(capsys, "stages.dpo.trainer.beta=0.3")
    assert reasons["dpo"] == "trainer.beta was 0.1 and is 0.3" and list(reasons) == ["dpo", "soup", "small", "gate"]
    assert ran("stages.dpo.trainer.beta=0.3") == list(reasons)
    assert "Stage small runs, since the result of soup has changed" in capsys.readouterr().err
    assert Path("runs/p/earlier/dpo-1/model/model.safetensors").read_bytes() == before["dpo/model/model.safetensors"]
    assert results_in(Path("runs/p")) != before
    assert would_run(capsys) == {} and ran() == [] and results_in(Path("runs/p")) == before
    assert ran("stages.dpo.trainer.beta=0.3") == []
    assert would_run(capsys, "stages.sft.trainer.lora.rank=16")["sft"] == "trainer.lora.rank was 4 and is 16"


@pytest.mark.parametrize(
    ("file", "stage", "reason"),
    [
        ("questions.jsonl", "drafts", "the content of generate.input has changed"),
        ("base/tokenizer_config.json", "drafts", "the content of model.name_or_path has changed"),
        ("reward.py", "kept", "the code of filter.rewards.0.function has changed"),
        ("scoring.py", "kept", "the code of filter.rewards.0.function has changed"),
        ("runs/p/kept/rows.jsonl", "kept", "its rows.jsonl has changed"),
        ("runs/p/small/config.json", "small", "its config.json has changed"),
    ],
)
def test_a_changed_file_is_noticed(file, stage, reason, project, capsys):
    with Path(file).open("a") as stream:
        stream.write("\n")
    assert next(iter(would_run(capsys).items())) == (stage, reason)


def test_a_stage_whose_new_result_is_the_same_leaves_its_dependents_alone(project):
    Path("scoring.py").write_text(Path("scoring.py").read_text() + "# A comment.\n")
    assert ran() == ["kept"]


def test_a_deleted_model_is_exported_again_and_a_renamed_stage_keeps_its_result(project):
    before = results_in(Path("runs/p"))
    shutil.rmtree("runs/p/dpo/model")
    assert ran() == ["dpo"] and results_in(Path("runs/p")) == before and not Path("runs/p/earlier").exists()
    Path("p.yaml").write_text(Path("p.yaml").read_text().replace("small", "packed"))
    assert ran() == [] and Path("runs/p/packed/model.safetensors").read_bytes() == before["small/model.safetensors"]


def test_a_failed_gate_stops_later_stages_and_is_judged_again_without_scoring(project, capsys):
    write_pipeline("p.yaml", STAGES | {"last": {"run": "export", "model": model_of("sft")}})
    strict = "stages.gate.eval.require.perplexity.perplexity='< 1'"
    for _ in range(2):
        assert main(["run", "p.yaml", strict]) == 3
        assert list(statuses().values())[-3:] == ["cached", "failed", "skipped"] and not Path("runs/p/last").exists()
    assert "perplexity.perplexity" in capsys.readouterr().err
    with pytest.raises(elm.GateError) as failure:
        elm.run("p.yaml", strict)
    assert statuses(failure.value.stages) == statuses()
    with pytest.raises(elm.ConfigError, match="its stage gate has failed"):
        elm.build_model("p.yaml")
    assert ran() == ["last"]


def test_the_file_and_the_folder_mean_the_last_model(project, capsys):
    assert elm.load_config("runs/p").model.name_or_path == str(Path("runs/p/small").absolute())
    assert main(["generate", "p.yaml", "--prompt", "Hi", "--max-tokens", "2"]) == 0
    assert "runs/p/small, the pipeline's last model" in capsys.readouterr().err
    assert main(["train", "p.yaml"]) == 2 and "elm run" in capsys.readouterr().err


def test_the_last_model_takes_the_command_lines_settings_and_not_the_files_quantization(project):
    write_pipeline("p.yaml", STAGES, quantization={"dtype": "nf4"})
    config = with_meant_model(elm.load_config("p.yaml", "model.chat_template=llama3"))
    assert (Path(config.model.name_or_path).name, config.model.chat_template) == ("small", "llama3")
    assert config.quantization is None


def test_rows_whose_images_have_moved_are_written_again(llama, tmp_path, monkeypatch):
    kept = {"run": "filter", "filter": {"input": "rows.jsonl", "rewards": [{"regex": "cat"}]}}
    monkeypatch.chdir(write_project(tmp_path / "here", llama, {"kept": kept}))
    noise(4, 4).save("cat.png")
    Path("rows.jsonl").write_text('{"prompt": "What?", "images": ["cat.png"], "completion": "A cat."}')
    assert ran() == ["kept"] and ran() == []
    monkeypatch.chdir((tmp_path / "here").rename(tmp_path / "there"))
    assert ran() == ["kept"]
    assert json.loads(Path("runs/p/kept/rows.jsonl").read_text())["images"] == [str(Path("cat.png").absolute())]


@pytest.mark.slow
def test_an_evaluation_after_qlora_has_the_scores_of_its_run(llama, tmp_path, monkeypatch):
    dpo = {"run": "train", "trainer": {"trainer_type": "dpo", "lora": {"rank": 4}}, "quantization": {"block_size": 16}}
    stages = {"dpo": dpo | {"data": {"train": "pairs.jsonl"}}}
    stages["scores"] = {"run": "eval", "model": model_of("dpo"), "data": {"eval": "pairs.jsonl"}}
    monkeypatch.chdir(write_project(tmp_path, llama, stages))
    Path("pairs.jsonl").write_text('{"prompt": "Hi", "chosen": "Hello.", "rejected": "No."}\n' * 4)
    metrics = elm.run("p.yaml", "stages.scores.quantization.block_size=16")[-1]["metrics"]
    assert main(["eval", "runs/p/dpo", "data.eval=pairs.jsonl", "--out", "scores.json"]) == 0
    assert metrics["dpo.margin"] == json.loads(Path("scores.json").read_text())["dpo"]["margin"] > 0


def test_the_report_of_an_earlier_sweep_stays(llama, tmp_path, monkeypatch):
    kept = {"run": "filter", "filter": {"input": "chats.jsonl", "rewards": [{"regex": "1"}]}}
    monkeypatch.chdir(write_project(tmp_path, llama, {"kept": kept}))
    assert main(["run", "p.yaml", "-m", "stages.kept.filter.keep=all,best"]) == 0
    report = Path("runs/p/report.html").read_text()
    assert ran() == [] and Path("runs/p/sweep.html").read_text() == report


def test_until_stops_after_its_stage(project):
    assert ran("stages.dpo.trainer.beta=0.5", until="sft") == []
    assert list(statuses().values()) == ["cached"] * 3 + ["skipped"] * 4
    with pytest.raises(elm.ConfigError, match="Did you mean sft"):
        elm.run("p.yaml", until="sf")


def test_the_exports_card_tells_its_lineage_without_paths(finished):
    card = (finished / "runs/p/small/README.md").read_text()
    lineage = card[card.index("## Lineage") :]
    places = [lineage.index(f"### `{name}`") for name in STAGES if name != "gate"]
    assert places == sorted(places) and str(finished.parent) not in card
    assert all(
        word in lineage for word in ("questions.jsonl", "reward.py:reward", "chats.jsonl", "dpo", "linear", "int8")
    )


def test_another_pipeline_or_other_files_in_the_folder_are_refused_and_stay(project):
    before = results_in(Path("runs/p"))
    write_pipeline("q.yaml", {"sft": STAGES["sft"] | {"trainer": {"seed": 1}}})
    with pytest.raises(elm.ConfigError, match=r"holds another pipeline, that of .*p\.yaml"):
        elm.run("q.yaml", "trainer.save_directory=runs/p")
    with Store(*[Path("runs/p")] * 2).claimed(), pytest.raises(elm.ConfigError, match="still running"):
        elm.run("p.yaml")
    with pytest.raises(elm.ConfigError, match="holds a run of `elm train`"):
        elm.run("p.yaml", "trainer.save_directory=runs/p/sft")
    Path("mine/sft").mkdir(parents=True)
    Path("mine/sft/notes.txt").write_text("Mine.")
    with pytest.raises(elm.ConfigError, match="holds a sft that no pipeline wrote"):
        elm.run("p.yaml", "trainer.save_directory=mine")
    assert results_in(Path("runs/p")) == before and os.listdir("mine") == ["sft"]  # noqa: PTH208


def test_each_stage_frees_its_arrays(llama, tmp_path, monkeypatch):
    from elm.pipeline import kinds

    monkeypatch.chdir(write_project(tmp_path, llama))
    gc.collect()
    held, before = [], sum(array.nbytes for array in jax.live_arrays())

    def measured(kind):
        return lambda work: held.append(sum(array.nbytes for array in jax.live_arrays()) - before) or kind(work)

    monkeypatch.setattr(kinds, "KINDS", {name: measured(kind) for name, kind in kinds.KINDS.items()})
    elm.run("p.yaml", "stages.last={run: export}")
    assert len(held) == 8 and max(held) < (llama / "model.safetensors").stat().st_size / 20


def test_a_serve_stage_serves_the_stages_model_under_its_name(project, monkeypatch):
    from starlette.testclient import TestClient

    def ask(app, listener, *_):
        with listener, TestClient(app, "http://127.0.0.1") as client:
            served.append((client.get("/v1/models").json()["data"][0]["id"], statuses()["api"]))

    served = []
    monkeypatch.setattr("elm.serve.server.serve", ask)
    monkeypatch.setattr("elm.infer.engine.Engine.warm_up", lambda _: None)
    write_pipeline("p.yaml", STAGES | {"api": {"run": "serve", "model": model_of("small"), "serve": {"port": 0}}})
    assert ran() == ["api"] and served == [("small", "done")]


@pytest.mark.slow
@pytest.mark.exhaustive_except("0")
@pytest.mark.parametrize("seed", range(3))
def test_a_pipeline_that_is_killed_at_random_moments_ends_the_same(seed, llama, tmp_path):
    whole, killed = (write_project(tmp_path / name, llama) for name in ("whole", "killed"))
    subprocess.run(RUN, cwd=whole, env=ONE_DEVICE, check=True, capture_output=True)
    moments, kills = random.Random(seed), 0
    for index in range(len(STAGES)):
        # The last kill may have come after this stage had finished too.
        starts = tuple(f"Stage {stage} runs" for stage in list(STAGES)[index:])
        with subprocess.Popen(RUN, cwd=killed, env=ONE_DEVICE, stderr=subprocess.PIPE, text=True) as process:
            if stage := next((line.split()[1] for line in process.stderr if line.startswith(starts)), None):
                seconds = json.loads((whole / f"runs/p/{stage}/.stage.json").read_text())["seconds"]
                time.sleep(moments.uniform(0, min(seconds, 2)))
                kills += process.poll() is None
            process.kill()
    subprocess.run(RUN, cwd=killed, env=ONE_DEVICE, check=True, capture_output=True)
    assert kills > 2 and results_in(killed / "runs/p") == results_in(whole / "runs/p")


@pytest.mark.slow
def test_two_hosts_run_one_pipeline(llama, tmp_path):
    folder = write_project(tmp_path / "project", llama)
    words = ["elm", "run", folder / "p.yaml", f"trainer.save_directory={folder / 'out'}"]
    for expected in ("done", "cached"):
        with running_hosts(tmp_path, *words) as hosts:
            assert [host.wait(300) for host in hosts] == [0, 0], hosts[0].log + hosts[1].log
            assert "gate" in hosts[0].printed and not hosts[1].printed
        assert set(statuses(json.loads((folder / "out/pipeline.json").read_text())).values()) == {expected}
