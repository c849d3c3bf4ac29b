from pathlib import Path

import pytest

import elm
from elm.config.pipeline import read_pipeline
from elm.load import compose_run

FILE = """model: {name_or_path: org/base, revision: v1, chat_template: chatml}
trainer: {seed: 7, lora: {rank: 4}}
data: {train: "${stage:kept}"}
stages:
  drafts:
    run: generate
    model: {name_or_path: org/teacher}
    generate: {input: questions.jsonl, system: 'Say \\${stage:this}.'}
  kept:
    run: filter
    filter: {input: "${stage:drafts}", rewards: [{regex: a}]}
  sft:
    run: train
    trainer: {lora: {alpha: 8}}
  gate:
    run: eval
    model: {name_or_path: "${stage:sft}"}
    quantization: int8
    data: {eval: held.jsonl}
    eval: {baseline: "${model.name_or_path}"}
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("p.yaml").write_text(FILE)


def configs(*overrides):
    return {stage.name: stage.config() for stage in read_pipeline(compose_run("p.yaml", overrides)).stages}


def test_a_stages_sections_are_merged_over_the_files():
    trainer = configs("stages.sft.trainer.weight_decay=0.1")["sft"].trainer
    assert (trainer.seed, trainer.lora.rank, trainer.lora.alpha, trainer.weight_decay) == (7, 4, 8, 0.1)
    assert trainer.save_directory == str(Path("runs/p/sft").absolute())


def test_defaults_that_describe_another_model_or_other_rows_are_left_out():
    drafts, _, sft, gate = configs().values()
    assert (drafts.model.revision, drafts.model.chat_template, drafts.data.train) == (None, "chatml", None)
    assert (gate.model.revision, gate.model.chat_template, gate.data.train) == (None, None, None)
    assert sft.model.revision == "v1"


def test_interpolations_mean_the_whole_file_and_a_section_may_name_a_preset():
    stages = configs()
    assert stages["gate"].eval.baseline == "org/base" and stages["gate"].quantization.dtype == "int8"
    assert stages["drafts"].generate.system == "Say ${stage:this}."


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("{alpha: 8}", "{alpah: 8}", r"p.yaml:14: stages.sft.trainer.lora.alpah is not a setting. Did you mean alpha"),
        ("seed: 7", "sed: 7", r"^p.yaml:2: trainer.sed is not a setting. Did you mean seed\?$"),
        ("stages:", "stage:", "For a pipeline, write stages"),
        ("stages:", "stagse:", "Did you mean stages"),
        ("run: train", "run: trian", "p.yaml:13: stages.sft.run must be one of .* Did you mean train"),
        (
            "${stage:sft}",
            "${stage:stf}",
            "p.yaml:17: stages.gate.model.name_or_path names the stage stf, which does not",
        ),
        ("${stage:sft}", "${stage:kept}", "which runs filter and gives rows. This key takes a model"),
        ("held.jsonl", '"${stage:sft}"', "which runs train and gives a model. This key takes rows"),
        ("org/teacher", '"${stage:sft}"', "a cycle: drafts needs sft needs kept needs drafts"),
        ("${stage:sft}", "${stage:gate}", "a cycle: gate needs gate"),
        ("${stage:drafts}", "x${stage:drafts}", "It stands alone"),
        ("    quantization: int8", "    generate: {n: 2}", "stages.gate.generate has no use in a stage that runs eval"),
        ("{lora: {alpha: 8}}", "{save_directory: x}", "Set it at the top of the file"),
        ("  sft:", "  ../sft:", "names the stage's folder"),
        ("  gate:", "  SFT:", "differ from the others in more than case"),
        ("run: filter", "run: serve", "must be the last stage"),
        ("    filter: {input", "    # {input", "stages.kept.filter is required in a filter stage"),
        ("stages:", "actions: [train]\nstages:", "actions cannot stand beside stages"),
    ],
)
def test_a_mistake_is_named_with_its_line(old, new, expected):
    Path("p.yaml").write_text(FILE.replace(old, new))
    with pytest.raises(elm.ConfigError, match=expected):
        elm.load_config("p.yaml")


def test_a_later_stage_that_makes_no_cycle_is_to_be_moved():
    with pytest.raises(elm.ConfigError, match=r"names the stage extra, which comes later\. Move it above sft"):
        configs("stages.extra={run: export}", "stages.sft.model.name_or_path=${stage:extra}")
