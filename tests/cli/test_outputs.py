import pytest

import elm
from elm.cli import main


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "setting", ["trainer.save_directory=gs://bucket/run", "actions=[{to_yaml: 'gs://bucket/run.yaml'}]"]
)
def test_a_url_is_no_output_path_in_a_config(setting):
    with pytest.raises(elm.ConfigError, match=r"is a URL.*gcsfuse"):
        elm.load_config("org/model", setting)


@pytest.mark.parametrize("command", ["export --out", "eval --out", "merge --out", "init --out", "generate --output"])
def test_a_url_is_no_output_path_in_a_flag(command, capsys):
    with pytest.raises(SystemExit) as stop:
        main([*command.split(), "s3://bucket/out", "org/model"])
    assert stop.value.code == 2 and "mount-s3" in capsys.readouterr().err


def test_a_url_is_no_output_path_in_python(tmp_path):
    with pytest.raises(elm.ConfigError, match="is a URL"):
        elm.merge({}, "hf://org/merged")
    assert not list(tmp_path.iterdir())
