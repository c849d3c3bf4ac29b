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


def test_eval_says_when_it_scores_the_base_of_a_finished_run(llama, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("elm.builders.evaluation.evaluate", lambda config: {})
    (tmp_path / "sft.yaml").write_text(f"model: {{name_or_path: {llama}}}")

    def notices(*overrides):
        assert main(["eval", "sft.yaml", *overrides]) == 0
        return capsys.readouterr().err

    assert "base model" not in notices()
    (trained := tmp_path / "runs/sft/model").mkdir(parents=True)
    assert "base model" not in notices("model.name_or_path=runs/sft/model")
    said = notices()
    assert f"scores the base model, {llama}" in said and f"model.name_or_path={trained}" in said
