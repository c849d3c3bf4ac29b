from pathlib import Path

import pytest

from elm.config.compose import preset_folders

BUNDLED = sorted(preset_folders(None)[0].glob("*/*.yaml"))


@pytest.mark.parametrize("path", BUNDLED, ids=lambda path: f"{path.parent.name}={path.stem}")
def test_a_preset_is_the_same_in_the_file_and_on_the_command_line(load, path):
    group, name = path.parent.name, path.stem
    assert load("", f"{group}={name}") == load(f"defaults:\n  - {group}: {name}")


def test_precedence_is_defaults_presets_file_command_line(load):
    text = "defaults: [trainer: lora]\ntrainer: {lora: {rank: 4}, seed: 1}\nquantization: {dtype: nf4, block_size: 32}"
    config = load(text, "quantization.block_size=16", "quantization=int8", "trainer.seed=2")
    trainer = config.trainer
    assert (trainer.total_batch_size, trainer.lora.alpha, trainer.lora.rank, trainer.seed) == (8, 32, 4, 2)
    assert (config.quantization.dtype, config.quantization.block_size) == ("int8", 16)


def test_a_preset_on_the_command_line_replaces_the_files_choice(load):
    assert load("defaults: [trainer: lora]", "trainer=full").trainer.lora is None


def test_an_empty_heading_keeps_the_preset(load):
    assert load("defaults: [trainer: lora]\ntrainer:\n#  seed: 1").trainer.lora.rank == 16


def test_own_presets_and_base_files_lie_beside_the_config(load):
    Path("experiment").mkdir()
    Path("experiment/long.yaml").write_text("# @package _global_\ntrainer: {max_length: 4096}")
    Path("base.yml").write_text("trainer: {seed: 7, max_length: 8}")
    trainer = load("defaults: [base, _self_]", "+experiment=long").trainer
    assert (trainer.seed, trainer.max_length) == (7, 4096)


def test_a_preset_can_go_to_a_companion(load):
    config = load("", "teacher_model.name_or_path=a/b", "quantization@teacher_model.quantization=int8")
    assert config.quantization is None and config.teacher_model.quantization.dtype == "int8"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("defaults:\n  - quantization: nf5", "sft.yaml:2: quantization has no preset nf5. Did you mean nf4?"),
        ("defaults:\n  - quantisation: nf4", "Did you mean quantization?"),
        ("defaults: [absent]", "no such file"),
        ("defaults: [sft]", "Does a file name itself?"),
    ],
)
def test_an_invalid_defaults_list_is_named(errors, text, expected):
    assert expected in errors(text)
