"""Runs whose records are older than the defaults. tests/release resumes ones that the releases really wrote."""

import json

import pytest

from elm.errors import ConfigError
from tests.families import write_config
from tests.judged import PAIRS, REPLIES, VERDICTS, train_plan

pytestmark = pytest.mark.usefixtures("one_device")


def store_record(folder, **settings):
    (folder / "checkpoints/1").mkdir(parents=True)
    (folder / "model").mkdir()
    identity = {"data.reading": 2} | {f"trainer.{key}": value for key, value in settings.items()}
    (folder / "run.json").write_text(json.dumps({"format_version": 1, "identity": identity}))
    return folder


def test_a_stored_run_keeps_its_length_rate_and_reference(llama, tmp_path):
    folder = store_record(tmp_path, max_length=96, learning_rate=2e-5)
    run = train_plan(
        llama, PAIRS, folder, "trainer_type: dpo, max_length: auto, learning_rate: auto", "loader.dtype=bf16"
    )
    assert (run.config.trainer.max_length, run.config.trainer.learning_rate) == (96, 2e-5)
    assert run.auxiliary.models["reference_model"].loader.param_dtype == "fp32"
    assert run.inputs.identity["data.reading"] == 2


def test_a_stored_run_keeps_its_router_weight_and_its_rows(tmp_path):
    experts, folder = (
        write_config(tmp_path / "moe", "mixtral", router_aux_loss_coef=0.9),
        store_record(tmp_path / "run"),
    )
    run = train_plan(experts, VERDICTS, folder, "seed: 0", "model.from_scratch=true")
    assert (run.config.trainer.router_aux_loss_coef, run.inputs.datasets.train.summary.examples) == (0.9, 4)
    with pytest.raises(ConfigError, match=r"is 0.01, but the run in .* has 0.9"):
        train_plan(experts, REPLIES, folder, "router_aux_loss_coef: 0.01", "model.from_scratch=true")
