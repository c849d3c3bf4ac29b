"""A stored run whose data now give other tokens says so, and its checkpoints still export."""

import json

import pytest

import elm
from elm.cli import main
from elm.data.encoders import Example
from elm.data.tokens import Tokens
from elm.errors import ConfigError, DataError
from tests.training_runs import assert_same_tensors, run_config, train

pytestmark = pytest.mark.usefixtures("one_device")


def write_rows(path, **flag):
    turns = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    path.write_text(json.dumps({"messages": [turns[0], turns[1] | flag, *turns]}))
    return path


def edit_identity(run, **changes):
    record = json.loads((run / "run.json").read_text())
    del record["checksum"]
    identity = record["identity"] | {f"data.{key.replace('_', '.')}": value for key, value in changes.items()}
    record["identity"] = {key: value for key, value in identity.items() if value is not None}
    (run / "run.json").write_text(json.dumps(record))


def test_other_tokens_from_the_same_rows_stop_the_run(llama, tmp_path, monkeypatch):
    data, run = write_rows(tmp_path / "a.jsonl", loss=False), tmp_path / "run"
    train(llama, data, run, "trainer.max_training_steps=1")
    elm.build_trainer(run_config(llama, data, run))

    # A later release that trains the first reply too. Its token cache would have another version.
    monkeypatch.setenv("ELM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("elm.data.encoders._cut", lambda tokens, _: [Example((Tokens(tokens.ids, tokens.ids >= 0),))])
    with pytest.raises(ConfigError, match="now give other tokens") as stop:
        elm.build_trainer(run_config(llama, data, run))
    assert f"elm export {run}/checkpoints/1 --out" in str(stop.value) and "\n" not in str(stop.value)
    assert main(["export", str(run / "checkpoints/1"), "--out", str(tmp_path / "out")]) == 0
    assert_same_tensors(tmp_path / "out", run / "model")


def test_a_run_of_the_first_release_says_that_its_tokens_are_unchecked(llama, tmp_path, capsys, monkeypatch):
    data, run = write_rows(tmp_path / "a.jsonl"), tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr("elm.runs.migration.VERSION", 2)
        train(llama, data, run, "trainer.max_training_steps=1")
    edit_identity(run, reading=None, train_spelled=None, train_tokens=None)
    train(llama, data, run, "trainer.max_training_steps=2")
    assert "recorded no checksum of its tokens" in " ".join(capsys.readouterr().err.split())

    # A row that now gives no example changes the data's fingerprint.
    edit_identity(run, train_fingerprint="of more examples")
    with pytest.raises(ConfigError, match="now give other tokens"):
        elm.build_trainer(run_config(llama, data, run))
    with pytest.raises(DataError, match=r"weight: 0\.2.*elm 0\.1.*elm export"):
        elm.build_trainer(run_config(llama, write_rows(data, weight=0.2), run))
