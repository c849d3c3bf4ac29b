"""Each recipe for a CPU takes two steps, on its own bundled rows."""

import math
import subprocess
import sys

import pytest

from elm.cli import main
from tests.examples.conftest import ROOT
from tests.runs import logged

RECIPES = [path for path in sorted(ROOT.glob("recipes/*.yaml")) if "train: data/" in path.read_text()]


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_a_recipe_trains(recipe, stand_ins, monkeypatch):
    monkeypatch.chdir(stand_ins)
    # The stand-ins' tokenizer spells nearly letter by letter.
    assert main(["train", str(recipe), "trainer.max_training_steps=2", "trainer.max_length=256"]) == 0
    out = stand_ins / "runs" / recipe.stem
    assert logged(out, "step")[-1] == 2 and math.isfinite(logged(out)[-1])
    assert (out / "model/model.safetensors").is_file()


def test_the_vision_recipes_train_on_what_their_script_draws(stand_ins, monkeypatch):
    monkeypatch.chdir(stand_ins)
    subprocess.run([sys.executable, ROOT / "recipes/draw_gauges.py"], check=True)
    for name in "vision_lora", "image_classification":
        assert main(["train", str(ROOT / f"recipes/{name}.yaml"), "trainer.max_training_steps=2"]) == 0
        assert math.isfinite(logged(stand_ins / "runs" / name, "eval_loss")[-1])
