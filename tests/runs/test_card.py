import shutil

import pytest
from huggingface_hub import ModelCard

import elm
from elm.builders.description import describe_model
from elm.cli import main
from elm.provenance import Origin, Source
from elm.runs.card import training_card
from tests.training_runs import logged, train

pytestmark = pytest.mark.usefixtures("one_device")


@pytest.mark.slow
def test_a_card_has_names_settings_and_metrics_and_no_path_or_key(llama, chats, tmp_path):
    data = shutil.copy(chats, tmp_path / "<b>`my chats.jsonl")
    settings = "trainer.lora.rank=2", "data.eval=0.2", "inference.api_key=sesame", "trainer.weight_decay=0.25"
    run = train(llama, data, tmp_path / "run", *settings)
    assert main(["export", str(run / "model"), "quantization=int8", "--out", str(tmp_path / "small")]) == 0
    before, after = logged(run, "eval_loss")
    for folder, library in [
        (run / "adapter", "peft"),
        (run / "model", "transformers"),
        (tmp_path / "small", "elm"),
    ]:
        card = ModelCard.load(folder / "README.md")
        assert (card.data.library_name, card.data.pipeline_tag, card.data.base_model) == (
            library,
            "text-generation",
            None,
        )
        for shown in (
            llama.name,
            "`` <b>`my chats.jsonl ``",
            "rank: 2",
            "weight_decay: 0.25",
            f"{before:.4g} | {after:.4g}",
        ):
            assert shown in card.text
        assert not any(hidden in card.content for hidden in (str(tmp_path.parent), tmp_path.name, "sesame"))
    assert "dtype: int8" in card.text


def test_hub_ids_reach_the_metadata(llama, tmp_path):
    config = {"model": {"name_or_path": "org/base"}, "data": {"train": ["org/rows", str(tmp_path / "own.csv")]}}
    description = describe_model(elm.load_config(str(llama)).model)
    origin = Origin(kind="model", bases=(Source(name="org/base", commit="a" * 40),), step=1)
    card = ModelCard(training_card(elm.load_config(config), description, origin, tmp_path, "transformers"))
    assert (card.data.base_model, card.data.datasets) == ("org/base", ["org/rows"])


def test_a_card_does_not_say_where_the_run_was_logged(llama, tmp_path):
    wandb = {"entity": "inner-team", "project": "unreleased", "name": "third-try"}
    config = {"model": {"name_or_path": "org/base"}, "trainer": {"report_to": ["wandb"], "wandb": wandb}}
    description = describe_model(elm.load_config(str(llama)).model)
    origin = Origin(kind="model", bases=(Source(name="org/base"),), step=1)
    card = training_card(elm.load_config(config), description, origin, tmp_path, "transformers")
    assert "org/base" in card
    assert [name for name in wandb.values() if name in card] == []


def test_a_card_names_a_judge_without_its_path_address_or_prompt(llama, tmp_path):
    remote = {"base_url": "http://127.0.0.1:1/inner", "name": "big", "prompt": "Our secret rubric."}
    rewards = [{"judge": remote}, {"judge": {"model": {"name_or_path": str(llama)}}}]
    config = {"model": {"name_or_path": "org/base"}, "trainer": {"trainer_type": "grpo", "rewards": rewards}}
    description = describe_model(elm.load_config(str(llama)).model)
    origin = Origin(kind="model", bases=(Source(name="org/base"),), step=1)
    card = training_card(elm.load_config(config), description, origin, tmp_path, "transformers")
    assert "judge: big" in card and f"judge: {llama.name}" in card and "for 1 step on" in card
    assert not any(private in card for private in ("inner", "rubric", str(llama.parent)))
