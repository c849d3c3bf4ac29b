"""Each recipe for a CPU takes two steps, on its own bundled rows."""

import json
import math
import re
import runpy
import subprocess
import sys

import pytest

from elm.cli import main
from tests.examples.conftest import ROOT
from tests.training_runs import logged

RECIPES = [path for path in sorted(ROOT.glob("recipes/*.yaml")) if "train: data/" in path.read_text()]


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
@pytest.mark.exhaustive_except("dpo", "grpo", "classification", "contrastive", "question_answering")
def test_a_recipe_trains(recipe, stand_ins, monkeypatch):
    monkeypatch.chdir(stand_ins)
    # The stand-ins' tokenizer spells nearly letter by letter.
    assert main(["train", str(recipe), "trainer.max_training_steps=2", "trainer.max_length=256"]) == 0
    out = stand_ins / "runs" / recipe.stem
    assert logged(out, "step")[-1] == 2 and math.isfinite(logged(out)[-1])
    assert (out / "model/model.safetensors").is_file()


def test_the_demo_scores_a_model_beside_its_base(stand_ins, monkeypatch, capsys):
    monkeypatch.chdir(stand_ins)
    assert (
        main(["train", str(ROOT / "recipes/demo.yaml"), "trainer.max_training_steps=2", "trainer.max_length=256"]) == 0
    )
    demo = runpy.run_path(str(ROOT / "recipes/score_demo.py"), run_name="__main__")
    assert re.search(r"wholly right +0/32 +0/32", capsys.readouterr().out)
    assert demo["fields"]('Here: {"who": "Ann", "day":"Friday"') == {"who": "Ann", "day": "Friday"}


def test_the_demo_is_scored_on_what_it_did_not_train_on():
    def rows(name):
        return [json.loads(line) for line in (ROOT / f"recipes/data/{name}.jsonl").read_text().splitlines()]

    def values(name):
        return {json.loads(row["completion"])[key] for row in rows(name) for key in ("who", "place")}

    assert not values("events") & values("events_held_out")
    replies = " ".join(row["completion"] for row in rows("general"))
    assert not [
        fact for fact in runpy.run_path(str(ROOT / "recipes/score_demo.py"))["FACTS"].values() if fact in replies
    ]


def test_the_vision_recipes_train_on_what_their_script_draws(stand_ins, monkeypatch):
    monkeypatch.chdir(stand_ins)
    subprocess.run([sys.executable, ROOT / "recipes/draw_gauges.py"], check=True)
    for name in "vision_lora", "image_classification":
        assert main(["train", str(ROOT / f"recipes/{name}.yaml"), "trainer.max_training_steps=2"]) == 0
        assert math.isfinite(logged(stand_ins / "runs" / name, "eval_loss")[-1])
