import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from elm.cli import main
from elm.cli.app import exit_status
from elm.cli.arguments import open_config
from elm.cli.commands import COMMANDS
from elm.errors import ConfigError
from elm.load import load_config
from tests.conftest import ONE_DEVICE


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sft.yaml").write_text("model:\n  name_or_path: org/model\nsharding:\n  axis_dims: [1, 4, 1, 2, 1]\n")


def test_help_imports_nothing_heavy():
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "elm", "--help"], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "usage: elm" in done.stdout and not imported & {"jax", "numpy", "transformers", "fastapi"}


def test_validate_prints_a_config_and_imports_nothing_heavy():
    arguments = [sys.executable, "-X", "importtime", "-m", "elm", "validate", "sft.yaml", "quantization=nf4"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert yaml.safe_load(done.stdout)["quantization"]["dtype"] == "nf4"
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pydantic" in imported and not imported & {"jax", "numpy", "transformers", "huggingface_hub"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["generate", "chat", "eval", "serve"])
def test_a_command_that_runs_a_model_imports_only_what_it_uses(name, llama):
    Path("text.jsonl").write_text('{"text": "Once upon a time"}\n')
    with socket.create_server(("127.0.0.1", 0)) as taken:  # The server stops there, once it has imported all.
        flags = {
            "generate": ["--prompt=Hi", "--max-tokens=1"],
            "eval": ["data.eval=text.jsonl"],
            "serve": [f"--port={taken.getsockname()[1]}"],
        }
        command = [sys.executable, "-X", "importtime", "-m", "elm", name, str(llama), *flags.get(name, [])]
        done = subprocess.run(command, input="/exit\n", capture_output=True, text=True, env=ONE_DEVICE)
    assert done.returncode == (2 if name == "serve" else 0), done.stderr[-2000:]
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    unused = {"orbax", "tensorstore", "datasets", "pyarrow", "pandas", "scipy", "lm_eval", "llguidance", "gguf", "av"}
    assert "jax" in imported and not imported & unused
    assert ("fastapi" in imported, "hydra" in imported) == (name == "serve", name == "eval")


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help_with_examples(name, capsys):
    with pytest.raises(SystemExit) as stop:
        main([name, "--help"])
    assert stop.value.code == 0 and f"\n  elm {name}" in capsys.readouterr().out
    assert main(["--help"]) == 0 and f"\n  {name} " in capsys.readouterr().out


@pytest.mark.parametrize("place", range(5))
def test_a_flag_may_stand_anywhere(place, capsys):
    words = ["train", "sft.yaml", "loader.dtype=bf16,bf61", "trainer.seed=1"]
    assert main([*words[:place], "-m", *words[place:]]) == 2
    assert "No job was started" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["trian", "sft.yaml"], "Did you mean train?"),
        (["validate", "absent.yaml"], "absent.yaml cannot be read"),
        (["train", "sft.yaml", "trainer.seed=1,2"], "Add -m"),
        (["train", "sft.yaml", "hydra/launcher=joblib"], "needs -m"),
        (["train", "trainer.seed=1"], "Name a config file"),
        (["init", "org/model", "--out", "sft.yaml"], "already exists"),
    ],
)
def test_a_users_fault_has_status_2_and_the_mend(words, expected, capsys):
    assert main(words) == 2
    output = capsys.readouterr()
    assert expected in output.err and not output.out


def test_an_unknown_flag_is_named_without_its_value(capsys):
    with pytest.raises(SystemExit) as stop:
        main(["validate", "sft.yaml", "--inference.api_key=hush"])
    errors = capsys.readouterr().err
    assert stop.value.code == 2 and "--inference.api_key" in errors and "hush" not in errors


def test_an_interrupt_has_status_1():
    def interrupted():
        raise KeyboardInterrupt

    assert exit_status(interrupted) == 1


@pytest.mark.parametrize(("overrides", "place"), [([], "sft.yaml:4"), (["sharding=tp"], "command line")])
def test_a_builders_error_gets_the_place_of_its_key(overrides, place):
    with pytest.raises(ConfigError) as caught, open_config("sft.yaml", overrides):
        raise ConfigError("needs 8 devices.", key="sharding.axis_dims")
    assert str(caught.value) == f"{place}: sharding.axis_dims needs 8 devices."


def test_init_writes_a_config_for_the_detected_task():
    Path("tiny").mkdir()
    Path("tiny/config.json").write_text(json.dumps({"model_type": "llama", "architectures": ["LlamaForCausalLM"]}))
    assert main(["init", "tiny"]) == 0
    assert load_config("elm.yaml").model.task == "causal-lm"


def test_schema_is_json_schema_that_forbids_unknown_keys(capsys):
    assert main(["schema"]) == 0
    schema = json.loads(capsys.readouterr().out)
    trainer = schema["$defs"]["TrainerConfig"]
    assert trainer["properties"]["learning_rate"]["default"] == "auto" and trainer["additionalProperties"] is False
