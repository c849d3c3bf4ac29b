"""Each mistake lies in a late stage, whose inputs do not exist yet, and is refused before any stage starts."""

import subprocess
import sys
from pathlib import Path

import pytest

import elm
from elm.cli import main
from tests.checkpoints import write_llama
from tests.pipelines import STAGES, model_of, write_pipeline, write_project


@pytest.fixture(autouse=True)
def project(one_device, llama, tmp_path, monkeypatch):
    monkeypatch.chdir(write_project(tmp_path, llama))


TYPOS = [
    ("stages.gate.data.eval=chat.jsonl", "stages.gate.data.eval names chat.jsonl, which does not exist"),
    ("stages.gate.eval.basline=base", "Did you mean baseline"),
    ("stages.kept.filter.rewards=[{function: 'reward.py:rewrad'}]", "rewrad"),
    ("stages.soup.merge.models.0.model=no/such/folder", "stages.soup.merge.models.0.model names no/such/folder"),
    ("stages.small.model.adapter=${stage:dpo}", "names the stage dpo, which trains no adapter"),
    ("stages.gate.data={train: chats.jsonl, eval: 0.2}", "a stage that made the model trains on those rows"),
    ("stages.dpo.model.name_or_path=runs/p/sft", "which is in the folder of a stage"),
    ("stages.gate.model.name_or_path=${stage:sft}/modle", "which the stage sft does not write"),
    ("stages.gate.eval.tasks=[perplexity, kl]", "kl needs the original"),
    ("stages.api={run: serve, serve: {host: 0.0.0.0}}", "API key"),
]


@pytest.mark.parametrize(("override", "expected"), TYPOS)
def test_a_typo_is_refused_before_jax_is_imported(override, expected):
    command = [sys.executable, "-X", "importtime", "-m", "elm", "run", "p.yaml", override]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 2 and expected in done.stderr and "jax" not in imported and not Path("runs").exists()


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["stages.kept.filter.keep=best"], "Stage dpo: .*rows of kept.*chosen"),
        (["stages.kept.filter.rewards=[{exact_answer: answer}]"], "answer"),
        (["stages.dpo.trainer.lora.target_modules=[q_prj]"], "q_prj"),
        (["stages.dpo.quantization=nf4"], "stages.dpo.quantization packs the weights"),
        (["stages.soup.merge.merge_method=lineer"], "Did you mean linear"),
        (["stages.dpo.model.added_tokens=['<new>']"], "tokenizer"),
        (["stages.soup.merge.models.1.model=wide"], "Shapes must agree"),
        (["stages.gate.quantization=nf4"], "the result of small is int8 already"),
        (["model.name_or_path=runs/p"], "the pipeline's own folder"),
        (["stages.gate.eval.max_length=100000"], "stages.gate.eval.max_length is 100000"),
        (["stages.more={run: train, model: {name_or_path: '${stage:small}'}, data: {train: chats.jsonl}}"], "packs"),
        (["stages.sft.model.config_overrides.intermediate_size=1000000000"], "Stage sft: This run needs about"),
        (["stages.drafts.model.config_overrides.intermediate_size=1000000000"], "leaves no room"),
        (["stages.e={run: export, model: {config_overrides: {intermediate_size: 1000000000}}}"], "needs about .* GB"),
    ],
)
def test_what_the_builders_would_refuse_is_refused_before_the_first_stage(overrides, expected):
    write_llama(Path("wide"), intermediate_size=96)
    with pytest.raises(elm.ElmError, match=expected):
        elm.run("p.yaml", *overrides)
    assert {path.name for path in Path("runs/p").glob("*")} <= {".pipeline"}


def test_a_future_teacher_with_other_tokens_is_refused():
    student = {"run": "train", "data": {"train": "chats.jsonl"}, "trainer": {"trainer_type": "distillation"}}
    teacher = STAGES["sft"] | {"model": {"added_tokens": ["<new>"]}}
    write_pipeline("p.yaml", {"sft": teacher, "student": student | {"teacher_model": model_of("sft")}})
    with pytest.raises(elm.ConfigError, match=r"stages\.student\.teacher_model"):
        elm.run("p.yaml")


def test_a_future_classifier_and_a_future_reward_model_pass(capsys):
    Path("labels.jsonl").write_text('{"text": "Fine.", "label": "good"}\n{"text": "Poor.", "label": "bad"}\n' * 4)
    Path("pairs.jsonl").write_text('{"prompt": "Hi", "chosen": "Hello.", "rejected": "No."}\n' * 4)
    grpo = {"trainer_type": "grpo", "num_generations": 2, "max_completion_length": 8}
    stages = {
        "labels": {"run": "train", "data": {"train": "labels.jsonl"}, "trainer": {"trainer_type": "classification"}},
        "scores": {"run": "eval", "model": model_of("labels"), "data": {"eval": "labels.jsonl"}},
        "scorer": {"run": "train", "data": {"train": "pairs.jsonl"}, "trainer": {"trainer_type": "reward"}},
        "rl": {
            "run": "train",
            "data": {"train": "questions.jsonl"},
            "trainer": grpo,
            "reward_model": model_of("scorer"),
        },
    }
    write_pipeline("p.yaml", stages)
    assert main(["validate", "p.yaml"]) == 0
    assert capsys.readouterr().out.count(" yes ") == 4 and not Path("runs").exists()


def test_a_stage_that_leaves_the_model_before_it_unused_is_told_so(capsys):
    write_pipeline("p.yaml", {"sft": STAGES["sft"], "more": STAGES["sft"] | {"data": {"train": "missing.jsonl"}}})
    assert main(["run", "p.yaml", "stages.more.data.eval=sft"]) == 2
    said = capsys.readouterr().err
    assert "The stage more uses the model at the top" in said and "data.eval names sft, which is read as a hub" in said


def test_pairs_of_single_answers_are_noticed_beforehand(capsys):
    assert main(["run", "p.yaml", "stages.drafts.generate.n=1", "stages.gate.data.eval=missing.jsonl"]) == 2
    assert "kept keeps pairs, but drafts answers each prompt once" in capsys.readouterr().err


def test_a_future_result_passes_as_a_reference_and_as_the_adapter_of_a_baseline():
    stages = {name: STAGES[name] for name in ("drafts", "kept", "sft", "dpo")}
    baseline = {"name_or_path": "base", "adapter": "${stage:sft}"}
    stages["gate"] = STAGES["gate"] | {"model": model_of("dpo"), "eval": {"baseline": baseline}}
    write_pipeline("p.yaml", stages, model={"name_or_path": "base", "chat_template": "chatml"})
    assert main(["plan", "p.yaml", "stages.dpo.reference_model.name_or_path=${stage:sft}"]) == 0


def test_a_filter_without_a_model_reads_the_files_columns():
    Path("rows.jsonl").write_text('{"q": "Hi", "a": "yes"}\n{"q": "Ho", "a": "no"}\n')
    kept = {"run": "filter", "filter": {"input": "rows.jsonl", "rewards": [{"regex": "yes"}], "min_reward": 1}}
    (entry,) = elm.run({"data": {"columns": {"prompt": "q", "completion": "a"}}, "stages": {"kept": kept}})
    assert entry["metrics"]["kept"] == 1
