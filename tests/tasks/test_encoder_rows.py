"""Rows of tags, questions, pairs and lists of labels, as people save them."""

import json

import datasets
import numpy as np
import pytest

import elm
from elm.builders.training import resolve_training
from elm.data import Chat
from elm.data.rows import parsed_cell
from elm.tasks.embedding import TextStyle, pair_encoder
from elm.train.auxiliary import AuxiliaryModels
from elm.train.objectives.base import StepContext
from tests.encoders import TAGS, write_bert, write_rows
from tests.training_runs import run_config

pytestmark = pytest.mark.usefixtures("one_device")
TAGGING, ANSWERING = "model.task=token-classification", "model.task=question-answering"
CLASSES, CONTRAST = "trainer.trainer_type=classification", "trainer.trainer_type=contrastive"


@pytest.fixture
def plan(tmp_path):
    def resolve(data, *overrides, kind="BertModel", labels=()):
        data = write_rows(tmp_path / "rows.jsonl", data) if isinstance(data, list) else data
        base = write_bert(tmp_path / "base", kind, labels)
        return resolve_training(
            run_config(base, data, tmp_path / "out", "trainer.shuffle_train_dataset=false", *overrides)
        )

    return resolve


def examples(plan):
    train = plan.inputs.datasets.train
    return [values for step in range(train.steps_per_epoch) for values in train.values(step)]


def test_a_cell_holds_a_list_in_any_usual_spelling():
    for cell in ('["a", "it\'s"]', "['a', \"it's\"]", "['a'\n \"it's\"]", ("a", "it's"), np.array(["a", "it's"])):
        assert parsed_cell(cell) == ["a", "it's"]
    assert [parsed_cell(cell) for cell in ("[3 0]", "[MASK]", "['a' ... 'b']")] == [[3, 0], "[MASK]", "['a' ... 'b']"]


def test_tags_are_the_same_from_csv_and_from_class_labels(plan, tmp_path):
    words, tags = ["Ann", "Lee", "ran"], ["B-PER", "I-PER", "O"]
    features = {
        "tokens": datasets.List(datasets.Value("string")),
        "ner_tags": datasets.List(datasets.ClassLabel(names=TAGS)),
    }
    table = datasets.Dataset.from_list([{"tokens": words, "ner_tags": [1, 2, 0]}], datasets.Features(features))
    table.to_parquet(tmp_path / "rows.parquet")
    table.save_to_disk(tmp_path / "saved")
    datasets.Dataset.from_list([{"tokens": words, "tags": tags}]).to_csv(tmp_path / "rows.csv")
    for data in ("rows.parquet", "saved", "rows.csv"):
        found = plan(tmp_path / data, TAGGING)
        assert examples(found) == [{"places": [1, 4, 7], "tags": tags}]
        assert found.model.description.labels == ("O", "B-PER", "I-PER")


def test_a_long_row_keeps_every_tag(plan):
    tags = ["O", "B-LOC"] * 30
    found = examples(plan([{"tokens": ["abc"] * 60, "tags": tags}], TAGGING))
    assert len(found) == 3 and [tag for values in found for tag in values["tags"]] == tags


def test_answers_are_the_same_in_every_nesting(plan, tmp_path):
    row, lists = {"question": "q", "context": "ab cd ef"}, {"text": ["cd"], "answer_start": [3]}
    listed = [{"text": "cd", "answer_start": 3}]
    rows = [row | {"answers": each} for each in (lists, listed, ["cd"], "cd", json.dumps(lists), str(lists))]
    qas = [{"question": "q", "answers": listed}, {"question": "q", "answers": [], "is_impossible": True}]
    rows.append({"version": "2", "data": [{"title": "t", "paragraphs": [{"context": row["context"], "qas": qas}]}]})
    assert [values["span"] for values in examples(plan(rows, ANSWERING))] == [[5, 6]] * 7 + [[0, 0]]


@pytest.mark.parametrize(
    ("labels", "overrides", "problem", "names", "targets"),
    [
        (["['b' 'a']", "[]", "b"], (), "multi_label_classification", ("a", "b"), [[1, 1], [0, 0], [0, 1]]),
        ([[0, 1], [0.0, 0.0]], (), "multi_label_classification", ("LABEL_0", "LABEL_1"), [[0, 1], [0, 0]]),
        ([1, "2.5"], (), "regression", ("score",), [1, 2.5]),
        ([1, 5], ("model.num_labels=1",), "regression", ("LABEL_0",), [1, 5]),
        ([1, 5], ("model.config_overrides.problem_type=regression",), "regression", ("score",), [1, 5]),
        ([1, 5], (), None, ("1", "5"), [0, 1]),
    ],
)
def test_the_labels_tell_the_problem(plan, labels, overrides, problem, names, targets):
    found = plan([{"text": "a", "label": label} for label in labels], CLASSES, *overrides)
    assert (found.model.description.config.get("problem_type"), found.model.description.labels) == (problem, names)
    assert found.objective.targets([values["label"] for values in examples(found)], names).tolist() == targets


def test_a_tagger_still_becomes_a_classifier_of_texts(plan):
    rows = [{"text": "a", "label": label} for label in ("no", "yes")]
    description = plan(rows, CLASSES, kind="BertForTokenClassification", labels=TAGS).model.description
    assert (description.task.name, description.labels) == ("sequence-classification", ("no", "yes"))


@pytest.mark.parametrize(
    ("setting", "row", "cause"),
    [
        (TAGGING, {"tokens": ["a", "b"], "tags": ["O"]}, ":1: This row has 2 tokens and 1 tags"),
        (TAGGING, {"tokens": "a b", "tags": ["O", "O"]}, ":1: tokens must be a list"),
        (CLASSES, {"tokens": ["a"], "tags": ["O"]}, "set model.task=token-classification"),
        (ANSWERING, {"question": "q", "context": "a b", "answers": "c"}, ":1: The answer 'c' is not in the context"),
        (ANSWERING, {"question": "q", "context": "a b", "answers": {"text": "b", "answer_start": 1}}, "character 2"),
        (ANSWERING, {"question": "q " * 60, "context": "a " * 60, "answers": []}, ":1: .* Shorten the question"),
        (CONTRAST, {"anchor": "a", "positive": " "}, ":1: positive is empty"),
    ],
)
def test_a_bad_row_is_named(plan, setting, row, cause):
    with pytest.raises(elm.DataError, match=cause):
        plan([row], setting)


def test_a_fraction_among_names_is_named(plan):
    with pytest.raises(elm.DataError, match=r"the score 0.5 and 'no'. At .*:2, a label is a fraction"):
        plan([{"text": "a", "label": label} for label in ("no", 0.5)], CLASSES)


@pytest.mark.parametrize(
    ("setting", "row"),
    [
        (TAGGING, {"tokens": ["a", "b"], "tags": ["O", "B-X"]}),
        (ANSWERING, {"question": "q", "context": "a b", "answers": "b"}),
        (CONTRAST, {"anchor": "a", "positive": "b", "negative": "c"}),
        (CLASSES, {"text": "a", "label": ["x", "y"]}),
        (CLASSES, {"text": "a", "label": 2.5}),
    ],
)
def test_a_plan_compiles_for_the_batch_that_training_makes(plan, setting, row):
    found = plan([row], setting)
    stage = StepContext(found.model.abstract(), AuxiliaryModels(), found.config.trainer)
    batches = found.objective.largest_batch(stage), found.objective.prepare(stage, found.inputs.datasets.train, 0).batch
    largest, real = ({name: (array.shape, array.dtype) for name, array in batch.items()} for batch in batches)
    assert largest == real


def test_an_answer_across_the_windows_gets_one_of_its_own_and_a_longer_one_is_left_out(plan):
    words = [letter for letter in "abcdefghijklmnopqrstuvwxyz" for _ in range(6)]
    rows = [
        {"question": "q", "context": " ".join(words), "answers": {"text": " ".join(words[20:end]), "answer_start": 40}}
        for end in (75, 150)
    ]
    found = plan(rows, ANSWERING)
    spans = [values["span"] for values in examples(found) if any(values["span"])]
    assert [last - first + 1 for first, last in spans] == [55]
    assert found.inputs.datasets.train.summary.dropped == 1


def test_lower_case_spares_special_tokens(tmp_path):
    chat = Chat(elm.build_tokenizer(str(write_bert(tmp_path))))
    (example,) = pair_encoder(TextStyle(lower_case=True)).encode({"anchor": "A [SEP] B", "positive": "C"}, chat, 32)
    assert example.sequences[0].ids.tolist() == chat.tokenizer.encode("a [SEP] b")
