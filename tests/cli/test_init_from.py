from pathlib import Path

import pytest
import yaml

import elm
from elm.cli import main

ORIGINAL = r"""base_model: org/model
learning_rate: 1e-4
datasets: [{path: "${oc.env:HOME} #.jsonl", type: chat_template}]
output_dir: ???
hub_token: hf_secret
my_token: hf_secret
"a\ntrainer: b": 1
hf_token=hf_secret: 1
neftune_noise_alpha: 5
"""


@pytest.fixture(autouse=True)
def original(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my run.yml").write_text(ORIGINAL)


def test_each_key_is_in_the_file_and_text_stays_text(capsys):
    assert main(["init", "--from", "my run.yml", "--accept", "all"]) == 0
    printed, text = capsys.readouterr(), Path("elm.yaml").read_text()
    assert printed.out == "elm.yaml\n"
    assert "warning: my run.yml:9: neftune_noise_alpha is unsupported" in printed.err
    assert "hf_secret" not in text + printed.err
    assert [key for key in yaml.safe_load(ORIGINAL) if key.isidentifier() and key not in text] == []
    config = elm.load_config("elm.yaml")
    assert (config.data.train[0].path, Path(config.trainer.save_directory).name) == ("${oc.env:HOME} #.jsonl", "???")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--from", "my run.yml"], "my run.yml:9: neftune_noise_alpha is unsupported"),
        (["--from", "my run.yml", "--strict"], "Nothing was written"),
        (["--from", "my run.yml", "--accept", "neftune_noise_alpha"], "my_token is unsupported"),
        (["--from", "my run.yml", "--accept", "learning_rate"], "not among the unsupported keys"),
        (["--from", "my run.yml", "--out", "my run.yml"], "already exists"),
        (["--from", "my run.yml", "--trainer-type", "dpo"], "is for TRL's files"),
        (["--from", "my run.yml", "org/model"], "either a MODEL or"),
        (["--from", "absent.yml"], "cannot be read"),
        (["org/model", "--devices", "2"], "only with --from"),
    ],
)
def test_a_refusal_writes_nothing(words, cause, capsys):
    assert main(["init", *words]) == 2
    assert cause in capsys.readouterr().err
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"my run.yml": ORIGINAL}


@pytest.mark.parametrize("command", ["train", "validate", "plan", "eval", "serve", "run"])
def test_other_commands_name_the_conversion(command, capsys):
    assert main([command, "my run.yml"]) == 2
    advice = "my run.yml is a config of Axolotl. Convert it first: elm init --from 'my run.yml' --out elm.yaml\n"
    assert capsys.readouterr().err == advice


def test_the_command_that_a_refusal_advises_converts(capsys):
    Path("short.yml").write_text(ORIGINAL.partition("output_dir")[0] + "neftune_noise_alpha: 5\nloraplus_lr_ratio: 4")
    assert main(["init", "--from", "short.yml"]) == 2
    advised = capsys.readouterr().err.rpartition("add ")[2].split()
    assert advised == ["--accept", "neftune_noise_alpha", "loraplus_lr_ratio"]
    assert main(["init", "--from", "short.yml", *advised]) == 0
    assert "neftune_noise_alpha is unsupported" in Path("elm.yaml").read_text()
