"""What d4f9e30 stored still resumes and loads, and gives the numbers that it gave."""

import numpy as np
import pytest

import elm
from tests.release.cases import LAST_STEP, distance, logits_of
from tests.release.cases_d4f9e30 import EXPORTS, FINISHED_RUNS, RUNS, logged, run_config

pytestmark = pytest.mark.usefixtures("one_device")
TOLERANCE = 1e-4
# Another processor's order of summation flips a few roundings to 8 bits, and a high rate magnifies it.
WIDER_TOLERANCES = {"adam_8bit": 3e-3, "lora_dropout_best": 3e-3, "experts_muon": 1e-3}
QUICK = ("unnamed_lora", "experts")


@pytest.mark.parametrize("name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in RUNS])
def test_a_stopped_run_goes_on_as_it_began(name, expected, capsys):
    folder, tolerance = f"d4f9e30/stopped/{name}", WIDER_TOLERANCES.get(name, TOLERANCE)
    result = elm.build_trainer(run_config(RUNS[name], folder)).train()
    assert "from step 2" in capsys.readouterr().err
    assert (result.step, result.best_step or 0) == (LAST_STEP, expected[f"{folder}/best_step"])
    for metric in ("loss", "eval_loss", "reward"):
        np.testing.assert_allclose(logged(folder, metric), expected[f"{folder}/{metric}"], rtol=tolerance, atol=1e-6)
    assert distance(logits_of(f"{folder}/model"), expected[f"{folder}/logits"]) < tolerance


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_a_finished_run_stays_finished(name, expected, capsys):
    folder = f"d4f9e30/finished/{name}"
    result = elm.build_trainer(run_config(FINISHED_RUNS[name], folder)).train()
    assert "is finished at step 5" in capsys.readouterr().err
    assert result.loss == expected[f"{folder}/loss"][-1]
    assert distance(logits_of(f"{folder}/model"), expected[f"{folder}/logits"]) < TOLERANCE


@pytest.mark.parametrize("name", EXPORTS)
def test_a_packed_export_gives_its_logits(name, expected):
    folder = f"d4f9e30/exports/{name}"
    assert distance(logits_of(folder), expected[f"{folder}/logits"]) < TOLERANCE
