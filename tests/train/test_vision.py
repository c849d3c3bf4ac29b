import json

import numpy as np
import pytest

import elm
from elm.cli import main
from tests.pictures import noise, write_vision_model
from tests.training_runs import logged, tensors, train

pytestmark = pytest.mark.usefixtures("no_read_back")
SHORT = "trainer.max_training_steps=2", "trainer.max_length=64"


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    folder, lines = tmp_path_factory.mktemp("rows"), []
    for number in range(4):
        noise(8 + 4 * number, 8).save(folder / f"{number}.png")
        question = {"images": [f"{number}.png"], "prompt": "<image>?"}
        lines.append(question | {"completion": "ab"[number % 2], "chosen": "a", "rejected": "bc"})
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return folder / "rows.jsonl"


@pytest.mark.slow
def test_a_sharded_run_that_trains_the_tower_has_the_losses_of_one_device(rows, tmp_path, devices):
    model, settings = write_vision_model(tmp_path / "model", "qwen3_vl"), (*SHORT, "trainer.train_vision=true")
    sharded = train(
        model, rows, tmp_path / "sharded", *settings, "sharding.axis_names=[pp,fsdp,tp]", "sharding.axis_dims=[2,2,2]"
    )
    devices(1)
    alone = train(model, rows, tmp_path / "alone", *settings)
    np.testing.assert_allclose(logged(sharded), logged(alone), rtol=1e-4)
    before, after = tensors(model), tensors(alone / "model")
    assert all((before[name] != after[name]).any() for name in before if "visual" in name and "weight" in name)


@pytest.mark.slow
def test_the_tower_is_frozen_and_an_export_keeps_the_processors_settings(vlm, rows, tmp_path, devices):
    devices(2)
    run = train(vlm, rows, tmp_path / "run", *SHORT, "model.processor_overrides.do_image_splitting=false")
    before, after = tensors(vlm), tensors(run / "model")
    assert {name for name in before if (before[name] == after[name]).all()} == {
        name for name in before if "vision_model" in name or "connector" in name
    }
    assert json.loads((run / "model" / "preprocessor_config.json").read_text())["do_image_splitting"] is False
    assert main(["export", str(run / "checkpoints" / "2"), "--out", str(tmp_path / "step")]) == 0
    np.testing.assert_equal(tensors(tmp_path / "step"), after)


@pytest.mark.slow
def test_dpo_over_a_packed_base_starts_at_its_reference_and_learns(vlm, rows, tmp_path, one_device):
    settings = "trainer.trainer_type=dpo", "trainer.lora.rank=2", "quantization=int8", "trainer.max_training_steps=3"
    losses = logged(train(vlm, rows, tmp_path / "run", *settings))
    assert losses[0] == pytest.approx(np.log(2), abs=1e-4)
    assert losses[-1] < losses[0] - 1e-3


@pytest.mark.parametrize(
    ("setting", "message"),
    [("trainer.sample_generations=1", "only prompts of text"), ("trainer.trainer_type=kto", "reads only text")],
)
def test_what_cannot_take_images_says_so(setting, message, vlm, rows, tmp_path, one_device):
    with pytest.raises(elm.ElmError, match=message):
        train(vlm, rows, tmp_path / "run", setting)
