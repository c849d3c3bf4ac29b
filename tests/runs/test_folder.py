"""Finding a run's result from its folder."""

import json

import pytest

from elm.errors import CheckpointError
from elm.runs.folder import FORMAT_VERSION, RunDirectory


def finished(folder, **record):
    (folder / "run.json").write_text(json.dumps({"format_version": FORMAT_VERSION, "exported_step": 2} | record))
    return RunDirectory(folder)


@pytest.mark.parametrize("record", [{"format_version": FORMAT_VERSION + 1}, {"checksum": "edited"}])
def test_a_run_that_cannot_be_resumed_still_has_its_result(tmp_path, record):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text("{}")
    assert finished(tmp_path, **record).result == tmp_path / "model"


def test_a_finished_run_without_weights_is_not_called_unfinished(tmp_path):
    with pytest.raises(CheckpointError, match="model has gone"):
        _ = finished(tmp_path).result
