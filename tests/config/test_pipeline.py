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


@pytest.mark.parametrize("written", ["${stages.sft}", "${stage.sft}", "${stages:sft}", "${sft}", "stage:sft"])
def test_a_misspelled_reference_is_shown_its_form(written):
    Path("p.yaml").write_text(FILE.replace("${stage:sft}", written))
    with pytest.raises(elm.ConfigError, match=r"p.yaml:17: .* write \$\{stage:sft\}"):
        elm.load_config("p.yaml")


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("stages.gate.model=${stage:sft}", 'Write model: {name_or_path: "${stage:sft}"}'),
        ("sft.trainer.seed=1", "Did you mean stages.sft?"),
        ("stages.stf.trainer.seed=1", "The file's stages are drafts, kept, sft, gate"),
        ("stages.sft.run=dpo", "write train, and set trainer.trainer_type"),
        ("stages.sft.seed=1", "Did you mean trainer.seed?"),
        ("stages.drafts.input=rows.jsonl", "Did you mean generate.input?"),
        ("stages.drafts.data.train=rows.jsonl", "which reads generate.input"),
    ],
)
def test_a_setting_in_the_wrong_place_is_shown_the_right_one(override, expected):
    with pytest.raises(elm.ConfigError) as refusal:
        configs(override)
    assert expected in str(refusal.value)


def test_an_unquoted_reference_in_braces_is_shown_its_quotes():
    Path("p.yaml").write_text(FILE.replace('"${stage:sft}"', "${stage:sft}"))
    with pytest.raises(elm.ConfigError, match=r"p.yaml:17: .* needs quotes"):
        configs()


def test_a_stages_rows_do_not_inherit_the_settings_of_another_source():
    source = "data.train={path: org/rows, split: test}", "stages.sft.data.train.path=${stage:kept}"
    assert configs(*source)["sft"].data.train.split is None


def test_a_packed_export_is_not_quantized_again_by_the_files_section():
    def quantization(export):
        later = "stages.later={run: eval, model: {name_or_path: '${stage:small}'}}"
        top = "quantization={dtype: nf4, kv_cache: int8}"
        return configs(top, f"stages.small={{run: export, {export}}}", later)["later"].quantization

    for export in ("quantization: {dtype: int8}", "quantization: null, export: {gguf_type: q8_0}"):
        assert (quantization(export).dtype, quantization(export).kv_cache) == ("none", "int8")
    assert quantization("quantization: null").dtype == "nf4"


def test_a_result_keeps_the_template_variables_of_its_training():
    gate = configs("stages.sft.model.chat_template_kwargs.enable_thinking=false")["gate"]
    assert gate.model.chat_template_kwargs == {"enable_thinking": False}


def test_an_evaluation_has_the_objective_of_the_stage_that_trained_its_model():
    dpo = "stages.sft.trainer={trainer_type: dpo, beta: 0.3}", "stages.sft.reference_model.name_or_path=org/reference"
    gate = configs(*dpo)["gate"]
    assert (gate.trainer.trainer_type, gate.trainer.beta) == ("dpo", 0.3)
    assert gate.reference_model.name_or_path == "org/reference" and gate.trainer.save_directory.endswith("gate")
    assert configs(*dpo, "stages.gate.trainer.trainer_type=sft")["gate"].reference_model is None


def test_a_dicts_stages_are_named_in_errors_and_know_their_own_models():
    stages = {"small": {"run": "export", "model": {"name_or_path": "org/other"}}}
    assert read_pipeline(compose_run({"stages": stages}, ())).stages[0].names_model
    with pytest.raises(elm.ConfigError, match=r"stages\.small\.export\.format takes"):
        elm.load_config({"stages": {"small": stages["small"] | {"export": {"format": "onnx"}}}})
