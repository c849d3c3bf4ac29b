"""What b5e4294 stored still resumes and loads, and gives the numbers that the release gave."""

import tarfile
from pathlib import Path

import numpy as np
import pytest

import elm
from elm.cli import main
from tests.release.cases import (
    ARCHIVE,
    EXPORTS,
    FRESH_RUNS,
    LAST_STEP,
    ROUTER_WEIGHT,
    RUNS,
    STOPPED_STEP,
    distance,
    logits_of,
    losses_of,
    run_config,
)
from tests.training_runs import assert_same_tensors

pytestmark = pytest.mark.usefixtures("one_device")
# Room for another processor's order of summation.
TOLERANCE = 1e-4
# That order flips a few roundings to bf16, and decides near ties in NF4's search for each block's scale.
WIDER_TOLERANCES = {"bf16": 1e-3, "qlora": 3e-2, "qlora_some_layers": 3e-2}


def assert_run_ends_as_released(case, folder, expected, tolerance):
    assert elm.build_trainer(run_config(case, folder)).train().step == LAST_STEP
    np.testing.assert_allclose(losses_of(folder), expected[f"{folder}/losses"], rtol=tolerance)
    assert distance(logits_of(f"{folder}/model"), expected[f"{folder}/logits"]) < tolerance


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.slow_except("full", "qlora")
def test_a_stopped_run_resumes_to_the_released_losses_and_logits(name, expected, capsys):
    tolerance = WIDER_TOLERANCES.get(name, TOLERANCE)
    assert_run_ends_as_released(RUNS[name], f"stopped/{name}", expected, tolerance)
    # A run that began again would reach the same numbers.
    assert "from step 2" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize("name", FRESH_RUNS)
@pytest.mark.slow_except("classifier")
def test_a_seed_draws_the_released_weights(name, expected):
    case = (*FRESH_RUNS[name], *([ROUTER_WEIGHT] if "alternating" in FRESH_RUNS[name] else []))
    assert_run_ends_as_released(case, f"fresh/{name}", expected, TOLERANCE)


@pytest.mark.parametrize("name", EXPORTS)
def test_a_packed_export_gives_the_released_logits(name, expected):
    assert b".weight_codes" in Path(f"exports/{name}/model.safetensors").read_bytes()
    assert distance(logits_of(f"exports/{name}"), expected[f"exports/{name}/logits"]) < TOLERANCE


@pytest.mark.parametrize("name", ["lora", "classifier"])
def test_a_released_checkpoint_exports_without_its_data(name, tmp_path, monkeypatch):
    folder = f"stopped/{name}"
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(
            tmp_path, [m for m in archive if m.name.startswith(("bases", "data", folder))], filter="data"
        )
    monkeypatch.chdir(tmp_path)
    Path("data").rename("moved")
    base = f"model.name_or_path={Path('bases', RUNS[name][0]).resolve()}"
    assert main(["export", f"{folder}/checkpoints/{STOPPED_STEP}", base, "--out", "out"]) == 0
    Path("moved").rename("data")
    elm.build_trainer(run_config((*RUNS[name], f"trainer.max_training_steps={STOPPED_STEP}"), folder)).train()
    assert_same_tensors(Path("out"), Path(folder, "model"))
