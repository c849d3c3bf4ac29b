import traceback

import pytest
from pydantic import BaseModel

from elm.config.document import Document, Plain
from elm.config.validation import validate
from elm.errors import ConfigError
from elm.load import load_config


def test_values_are_read_by_the_type_of_their_field(load):
    config = load(
        """
model: {name_or_path: 1.10, revision: no, tokenizer: 007, adapter: None,
        chat_template_kwargs: {think: no, rate: 2e-5, id: 007, day: 2024-01-31, quoted: '1'}}
loader: {dtype: BF16, param_dtype: Float32}
data: {eval: '5e-2', columns: {prompt: on, completion: 2}}
trainer: {learning_rate: 2e-4, packing: off, seed: 010, save_steps: 1e3, gradient_checkpointing: AUTO}
eval: {tasks: perplexity}
inference:
"""
    )
    model, trainer = config.model, config.trainer
    assert (model.name_or_path, model.revision, model.tokenizer, model.adapter) == ("1.10", "no", "007", None)
    assert model.chat_template_kwargs == {"think": False, "rate": 2e-5, "id": "007", "day": "2024-01-31", "quoted": "1"}
    assert (config.loader.dtype, config.loader.param_dtype) == ("bf16", "fp32")
    assert (config.data.eval, config.data.columns) == (0.05, {"prompt": "on", "completion": "2"})
    assert (trainer.learning_rate, trainer.packing, trainer.seed, trainer.save_steps) == (2e-4, False, 10, 1000)
    assert (trainer.gradient_checkpointing, config.eval.tasks) == ("auto", ("perplexity",))


def test_all_errors_come_in_one_go_with_line_and_remedy(errors):
    text = """model:
  name_or_pth: a/b
loader: {dtype: bf61}
sharding:
  axis_dims: [1, -1, -1, 1, 1]
data:
  train: [a.jsonl, {path: b.jsonl, wieght: 2}]
learning_rate: 1
trainer:
  seed: true
  seed: 2
  gradient_checkpointing: maybe
"""
    assert errors(text, "trainer.learning_rte=1").splitlines() == [
        "sft.yaml:2: model.name_or_pth is not a setting. Did you mean name_or_path?",
        "sft.yaml:3: loader.dtype takes auto, bf16, fp16 or fp32, not `bf61`. Did you mean bf16?",
        "sft.yaml:5: sharding.axis_dims [1, -1, -1, 1, 1] may hold only one -1. [1, -1, 1, 1, 1] would do.",
        "sft.yaml:7: data.train.1.wieght is not a setting. Did you mean weight?",
        "sft.yaml:8: learning_rate is not a setting. Did you mean trainer.learning_rate?",
        "sft.yaml:10: trainer.seed takes a whole number of at least 0, not `true`.",
        "sft.yaml:11: trainer.seed is given twice, first on line 10. Keep one.",
        "sft.yaml:12: trainer.gradient_checkpointing takes true, false or auto, not `maybe`.",
        "command line: trainer.learning_rte is not a setting. Did you mean learning_rate?",
    ]


@pytest.mark.parametrize(
    "text",
    [
        "data: {eval: 5}",
        "data: {eval: false}",
        "data: {train: {weight: 1}}",
        "data: {train: [[a]]}",
        "data: {train: ''}",
        "sharding: {axis_dims: [1, x, 1, 1, 1]}",
        "trainer: {learning_rate: .nan}",
        "trainer: {learning_rate: '0,001'}",
        "trainer: {seed: 1.5}",
        "trainer:\n  seed: ???",
        "trainer: {lora: true}",
        "quantization: {pattern: '('}",
    ],
)
def test_one_error_gives_one_message(errors, text):
    (message,) = errors(text).splitlines()
    assert message.startswith("sft.yaml:") and text.partition(":")[0] + "." in message


def test_a_python_bool_is_no_number():
    with pytest.raises(ConfigError, match=r"trainer\.learning_rate takes a number"):
        load_config({"model": {"name_or_path": "a/b"}, "trainer": {"learning_rate": True}})


@pytest.mark.parametrize(
    ("text", "overrides"),
    [
        ("inference: {api_key: [hush]}", []),
        ("inference: {api_kye: hush}", []),
        ("inference:\n  api_key:hush", []),
        ("inference: {api_key:hush}", []),
        ("inference:\n  api_key: 'hush", []),
        ("inference:\n  api_key: *hush", []),
        ("inference:\n  api_key: ${hush}", []),
        ("", ["inference.api_key=hush,hush"]),
        ("", ["inference.api_key=hush(["]),
        ("", ["inference.api_key:hush"]),
    ],
)
def test_no_error_shows_the_api_key(load, text, overrides):
    with pytest.raises(ConfigError) as caught:
        load(text, *overrides)
    assert "hush" not in "".join(traceback.format_exception(caught.value))


def test_another_schema_is_read_in_the_same_way():
    class Recipe(BaseModel):
        name: str
        weights: float | list[float]

    recipe = validate(Document({"name": Plain("no"), "weights": [Plain("1e-1")]}), Recipe)
    assert recipe == Recipe(name="no", weights=[0.1])


def test_one_target_is_a_list_of_one_and_no_pattern():
    for given, meant in [("q_proj", ("q_proj",)), (".*q_proj", ".*q_proj"), ("all-linear", "all-linear")]:
        config = load_config({"model": {"name_or_path": "a/b"}, "trainer": {"lora": {"target_modules": given}}})
        assert config.trainer.lora.target_modules == meant
