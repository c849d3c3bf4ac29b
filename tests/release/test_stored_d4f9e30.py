"""What d4f9e30 stored still resumes and loads, and gives the numbers that it gave."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import elm
from elm.cli import main
from tests.conftest import ONE_DEVICE
from tests.release.cases import LAST_STEP, distance, logits_of
from tests.release.cases_d4f9e30 import EXPORTS, FINISHED_RUNS, RUNS, SWEEP, SWEPT, logged, run_config, settings_of

pytestmark = pytest.mark.usefixtures("one_device")
TOLERANCE = 1e-4
# Another processor's order of summation flips a few roundings to 8 bits, and a high rate magnifies it.
WIDER_TOLERANCES = {"adam_8bit": 3e-3, "lora_dropout_best": 3e-3, "experts_muon": 1e-3, "qlora_on_qlora": 3e-3}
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


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_a_finished_run_exports_what_it_trained(name, expected, tmp_path):
    folder = f"d4f9e30/finished/{name}"
    assert main(["export", folder, "--out", str(tmp_path / "out")]) == 0
    packed = b"weight_codes" in (tmp_path / "out/model.safetensors").read_bytes()
    assert packed == (name == "qlora")
    # Near ties in the search for a block's scale fall otherwise on another processor.
    assert distance(logits_of(tmp_path / "out"), expected[f"{folder}/logits"]) < (3e-2 if packed else TOLERANCE)


def test_extending_a_finished_run_keeps_the_users_card(expected, tmp_path):
    run = shutil.copytree("d4f9e30/finished/lora", tmp_path / "run")
    (run / "model/README.md").write_text("mine")
    elm.build_trainer(run_config((*FINISHED_RUNS["lora"], "trainer.max_training_steps=6"), str(run))).train()
    assert (run / "model/README.md").read_text() == "mine"
    assert "Trained for 6 steps" in (run / "adapter/README.md").read_text()
    assert distance(logits_of(run / "model"), logits_of(run / "checkpoints/6")) < TOLERANCE


@pytest.mark.slow
def test_a_sweep_trains_nothing_again_and_keeps_its_ranking(expected):
    def ranking():
        return [(job["folder"], job["value"]) for job in json.loads(Path("d4f9e30/sweep/sweep.json").read_text())]

    before, (config, overrides) = ranking(), settings_of(SWEEP, "d4f9e30/sweep")
    Path("sweep.json").write_text(json.dumps(config))
    words = [sys.executable, "-m", "elm", "train", "sweep.json", *overrides, "-m", SWEPT]
    done = subprocess.run(words, env=ONE_DEVICE, capture_output=True, text=True, check=True)
    assert done.stderr.count("is finished at step 5") == 2
    assert ranking() == before
