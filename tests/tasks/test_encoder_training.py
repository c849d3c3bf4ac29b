"""Training the encoders' tasks, and scoring the results with `elm eval`."""

import json

import numpy as np
import pytest

import elm
from elm.builders.evaluation import evaluate
from elm.cli import main
from elm.tasks.question_answering import answer_metrics
from tests.encoders import write_bert, write_embedder, write_rows
from tests.training_runs import logged, run_config, train

LEARN = ("trainer.max_training_steps=40", "trainer.learning_rate=2e-2", "trainer.max_length=32")


@pytest.mark.slow
def test_in_batch_negatives_span_the_devices_and_no_more_than_a_batch(tmp_path, devices, monkeypatch, no_read_back):
    # A CPU would otherwise take these examples one at a time.
    monkeypatch.setattr("elm.train.microbatches._CPU_MICROBATCH_TOKENS", 1)
    write_embedder(base := tmp_path / "base")
    rows = [
        {"anchor": f"a {n}", "positive": f"p{n} " * n} | ({"negative": f"no {n}"} if n % 2 else {}) for n in range(1, 6)
    ]
    devices(1)
    engine, losses = elm.build_engine(elm.load_config(str(base), "loader.dtype=fp32")), []
    for batch in (rows[:3], rows[3:]):
        candidates = [row[field] for field in ("positive", "negative") for row in batch if field in row]
        scores = 20 * engine.embed([row["anchor"] for row in batch]) @ engine.embed(candidates).T
        losses += list(np.logaddexp.reduce(scores, axis=1) - scores.diagonal())
    devices(2)
    settings = ["trainer_type=contrastive", "total_batch_size=3", "gradient_accumulation_steps=2"]
    settings += ["max_training_steps=1", "shuffle_train_dataset=false"]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    out = train(base, data, tmp_path / "out", "sharding=dp", *(f"trainer.{each}" for each in settings))
    assert logged(out) == pytest.approx([np.mean(losses)], rel=1e-4)


@pytest.mark.slow
def test_a_tagger_learns_and_eval_agrees_with_training(tmp_path, one_device, no_read_back):
    rows = [
        {"tokens": ["X", "Y", "a"], "tags": ["B-PER", "I-PER", "O"]},
        {"tokens": ["a", "X"], "tags": ["O", "B-PER"]},
    ]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    test = write_rows(tmp_path / "test.jsonl", [rows[0], rows[1] | {"tags": ["B-PER", "I-PER"]}])
    settings = "model.task=token-classification", f"data.eval={test}", *LEARN
    out = train(write_bert(tmp_path / "base"), data, tmp_path / "out", *settings)
    scores = evaluate(run_config(out / "model", data, out, f"data.eval={test}"))["token-classification"]
    assert scores == {"f1": 0.5, "precision": 0.5, "recall": 0.5, "accuracy": 0.6, "examples": 2}
    assert logged(out, "eval_f1")[-1] == 0.5


@pytest.mark.slow
def test_an_answerer_learns_to_point_and_to_decline(tmp_path, one_device, no_read_back):
    rows = [
        {"question": "q", "context": "a X Y b", "answers": "X Y"},
        {"question": "q", "context": "b a", "answers": []},
    ]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    out = train(write_bert(tmp_path / "base", "BertForQuestionAnswering"), data, tmp_path / "out", *LEARN)
    test = write_rows(tmp_path / "test.jsonl", [*rows, rows[0] | {"answers": "X"}])
    scores = evaluate(run_config(out / "model", data, out, f"data.eval={test}"))["question-answering"]
    assert scores == pytest.approx({"exact_match": 2 / 3, "f1": (2 + 2 / 3) / 3, "examples": 3})


@pytest.mark.slow
def test_an_adapter_keeps_its_problem_type(tmp_path, one_device, no_read_back, capsys):
    rows = [{"text": "a", "label": ["x", "y"]}, {"text": "b c", "label": ["z"]}]
    base, data = write_bert(tmp_path / "base"), write_rows(tmp_path / "rows.jsonl", rows)
    out = train(base, data, tmp_path / "out", "trainer.trainer_type=classification", "trainer=lora", *LEARN)
    model = [str(base), f"model.adapter={out / 'adapter'}", "loader.dtype=fp32"]
    capsys.readouterr()
    assert not main(["generate", *model, "--prompt", "a"])
    assert json.loads(capsys.readouterr().out)["labels"] == ["x", "y"]
    assert not main(["eval", *model, f"data.eval={data}", "--json"])
    assert json.loads(capsys.readouterr().out)["sequence-classification"]["micro_f1"] == 1
    assert main(["eval", *model, f"data.eval={write_rows(data, [{'text': 'a', 'label': 'w'}])}"]) == 2
    assert "has the label 'w', but the model's are x, y, z" in capsys.readouterr().err


def test_answers_are_compared_as_squad_compares_them():
    actual, predicted = [["The Red  Sea."], ["in 1874", "never"], [], []], ["red sea", "1874, or so", "x", ""]
    assert answer_metrics(actual, predicted) == pytest.approx({"exact_match": 0.5, "f1": (1 + 0.4 + 0 + 1) / 4})
