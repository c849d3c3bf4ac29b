"""Each recipe for a CPU takes two steps, on its own bundled rows."""

import json
import math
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


def test_the_demo_trains_and_quantizes_and_a_model_that_has_learned_nothing_fails_its_gate(stand_ins, monkeypatch):
    monkeypatch.chdir(stand_ins)
    settings = ["stages.sft.trainer.max_training_steps=2", "stages.small.quantization.block_size=16"]
    assert main(["run", str(ROOT / "recipes/demo.yaml"), *settings]) == 3
    stages = json.loads((stand_ins / "runs/demo/pipeline.json").read_text())
    assert [stage["status"] for stage in stages] == ["done", "done", "failed", "skipped"]


def test_every_stage_of_the_synthetic_data_recipe_passes_its_checks(stand_ins, monkeypatch, capsys):
    monkeypatch.chdir(stand_ins)
    assert main(["plan", str(ROOT / "recipes/synthetic_data.yaml")]) == 0
    assert capsys.readouterr().out.count(" yes ") == 4


def test_the_recipes_rewards():
    rewards = runpy.run_path(str(ROOT / "recipes/rewards.py"))
    replies = ['Here: {"who": "Ann", "day":"Friday"', '{"who": "Ann"}']
    assert rewards["right_event"](replies, ['{"who": "Ann", "day": "Friday"}'] * 2) == [True, False]
    sentences = [
        "The dogs ran to the river.",
        "The dog ran. It saw a river.",
        'The words are "dog" and "river".',
        "A dog.",
    ]
    assert rewards["uses_both_words"](sentences, [["dog", "river"]] * 4) == [True, False, False, False]


def test_the_demo_is_scored_on_what_it_did_not_train_on():
    def rows(name):
        return [json.loads(line) for line in (ROOT / f"recipes/data/{name}.jsonl").read_text().splitlines()]

    def values(name):
        return {json.loads(row["completion"])[key] for row in rows(name) for key in ("who", "place")}

    assert not values("events") & values("events_held_out")
    replies = " ".join(row["completion"] for row in rows("general"))
    assert not [row for row in rows("facts") if row["fact"] in replies]
    trained, held_out = ({w for row in rows(n) for w in row["words"]} for n in ("sentences", "sentences_held_out"))
    assert not trained & held_out


def test_the_vision_recipes_train_on_what_their_script_draws(stand_ins, monkeypatch):
    monkeypatch.chdir(stand_ins)
    subprocess.run([sys.executable, ROOT / "recipes/draw_gauges.py"], check=True)
    for name in "vision_lora", "image_classification":
        assert main(["train", str(ROOT / f"recipes/{name}.yaml"), "trainer.max_training_steps=2"]) == 0
        assert math.isfinite(logged(stand_ins / "runs" / name, "eval_loss")[-1])
