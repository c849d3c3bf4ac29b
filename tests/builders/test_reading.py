"""A run of elm 0.1 whose data are now read differently stops, and its checkpoints still export."""

import json

import pytest

import elm
from elm.cli import main
from elm.errors import ConfigError, DataError
from tests.runs import assert_same_tensors, run_config, train

pytestmark = pytest.mark.usefixtures("one_device")


def write_rows(path, **flag):
    turns = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    path.write_text(json.dumps({"messages": [turns[0], turns[1] | flag, *turns]}))
    return path


def test_a_released_run_stops_with_the_cause_and_its_checkpoint_exports(llama, tmp_path, monkeypatch):
    data, run = write_rows(tmp_path / "a.jsonl", loss=False), tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr("elm.builders.migration.VERSION", 2)
        train(llama, data, run, "trainer.max_training_steps=1")
    elm.build_trainer(run_config(llama, data, run))

    # elm 0.1 recorded the same, less how it read the data.
    record = json.loads((run / "run.json").read_text())
    del record["identity"]["data.reading"], record["identity"]["data.train.spelled"]
    record.pop("checksum", None)
    (run / "run.json").write_text(json.dumps(record))
    with pytest.raises(
        ConfigError, match=r"read differently: replies that are marked as untrained.*a\.jsonl:1"
    ) as stop:
        elm.build_trainer(run_config(llama, data, run))
    assert f"elm export {run}/checkpoints/1 --out" in str(stop.value)
    assert elm.build_trainer(run_config(llama, data, run, "trainer.max_training_steps=1")).train().step == 1

    # A row with no trained reply now gives no example, which changes the data's fingerprint too.
    record["identity"]["data.train.fingerprint"] = "of more examples"
    (run / "run.json").write_text(json.dumps(record))
    with pytest.raises(ConfigError, match="read differently"):
        elm.build_trainer(run_config(llama, data, run, "trainer.max_training_steps=1"))

    with pytest.raises(DataError, match=r"weight: 0\.2.*elm 0\.1.*elm export"):
        elm.build_trainer(run_config(llama, write_rows(data, weight=0.2), run))
    assert main(["export", str(run / "checkpoints/1"), "--out", str(tmp_path / "out")]) == 0
    assert_same_tensors(tmp_path / "out", run / "model")
