"""Entities, answers, packed embeddings and reranking, from Python, the command line and the server."""

import json

import numpy as np
import pytest

from elm.builders.evaluation import evaluate
from elm.cli import main
from elm.tasks.token_classification import TagReader, find_entities
from tests.encoders import TAGS, write_bert, write_embedder, write_rows
from tests.serve.test_predictions import served
from tests.training_runs import run_config

pytestmark = pytest.mark.usefixtures("one_device")


def test_a_tagger_answers_alike_everywhere_and_joins_its_windows(tmp_path):
    engine, http = served(base := write_bert(tmp_path / "base", "BertForTokenClassification", TAGS))
    logits = np.asarray(engine.model([engine.tokenizer.encode("Ann saw it")]).logits)[0]
    row = {"tokens": ["Ann", "saw", "it"]}
    (found,) = http.post("/token-classification", json={"input": row}).json()["data"]
    assert found["tags"] == [TAGS[at] for at in logits[[1, 4, 7]].argmax(1)]
    rows, output = write_rows(tmp_path / "rows.jsonl", [row | {"tags": ["O"] * 3}]), tmp_path / "out.jsonl"
    assert not main(["generate", str(base), "loader.dtype=fp32", "--input", str(rows), "--output", str(output)])
    written = json.loads(output.read_text())
    assert (written["entities"], written["reference_tags"]) == (found["entities"], ["O"] * 3)
    assert [http.post("/token-classification", json={"input": bad}).status_code for bad in ("", [1], [])] == [400] * 3

    # Logits that follow the letters alone, so that every window agrees.
    text = TagReader(engine.reader.chat, engine.model.description, 32).read("Ann Lee, of it. " * 20)
    tag_of = {engine.tokenizer.convert_tokens_to_ids(letter): tag for letter, tag in (("A", 1), ("L", 2))}
    windows = [np.eye(5)[[tag_of.get(at, 0) for at in text.passage.framed(each)[0]]] for each in text.windows]
    entities, _ = find_entities(text, windows, TAGS)
    assert [each[:4] for each in entities] == [("PER", "Ann Lee", at, at + 7) for at in range(0, 320, 16)]


def test_the_answer_is_the_best_span(tmp_path, capsys):
    engine, http = served(base := write_bert(tmp_path, "BertForQuestionAnswering"))
    row = {"question": "q", "context": "a b c d e f"}
    inputs = engine.tokenizer(*row.values(), return_tensors="np")
    starts, ends = (np.asarray(each)[0, 3:-1] for each in engine.model(**inputs))
    _, first, last = max((starts[a] + ends[b], a, b) for a in range(6) for b in range(a, 6))
    body = {"input": [row | {"handle_impossible_answer": False}, row]}
    forced, free = http.post("/question-answering", json=body).json()["data"]
    assert forced["answer"] == row["context"][2 * first : 2 * last + 1]
    command = ["generate", str(base), "loader.dtype=fp32", "--prompt", "q"]
    assert not main([*command, "--context", row["context"]])
    assert json.loads(capsys.readouterr().out)["answer"] == free["answer"]
    assert main(command) == 2 and "--context" in capsys.readouterr().err
    assert http.post("/question-answering", json={"input": {"question": "q"}}).status_code == 400


def test_packed_texts_get_their_own_vectors_through_dense_and_prompts(tmp_path):
    dense = write_embedder(tmp_path, {"query": "q: "})
    engine, http = served(tmp_path, "inference.max_num_batched_tokens=128")
    texts = ["ab " * count for count in (1, 20, 3, 9, 14, 2, 19, 7, 11)]
    inputs = engine.tokenizer([f"q: {text}" for text in texts], padding=True, return_tensors="np")
    hidden, mask = np.asarray(engine.model(**inputs).last_hidden_state), inputs["attention_mask"][..., None]
    expected = np.tanh((hidden * mask).sum(1) / mask.sum(1) @ dense["linear.weight"].T + dense["linear.bias"])
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    answer = http.post("/v1/embeddings", json={"input": texts, "prompt_name": "query"}).json()
    np.testing.assert_allclose([each["embedding"] for each in answer["data"]], expected, atol=1e-5)
    assert "It has query" in http.post("/v1/embeddings", json={"input": "a", "prompt_name": "x"}).text
    np.testing.assert_allclose(engine.rerank(texts[0], texts[1:3]), engine.embed(texts[1:3]) @ expected[0], atol=1e-5)


def test_a_cross_encoder_reranks_and_is_scored(tmp_path):
    engine, http = served(base := write_bert(tmp_path / "base", "BertForSequenceClassification", ["LABEL_0"]))
    texts = ["one", "two more", "three"]
    logits = np.asarray(engine.model(**engine.tokenizer(["q"] * 3, texts, padding=True, return_tensors="np")).logits)[
        :, 0
    ]
    order = np.argsort(-logits).tolist()
    body = {"query": "q", "documents": [texts[0], {"text": texts[1]}, texts[2]], "top_n": 2}
    assert http.post("/v1/rerank", json=body).json()["results"] == [
        {
            "index": at,
            "document": {"text": texts[at]},
            "relevance_score": pytest.approx(1 / (1 + np.exp(-logits[at])), abs=1e-5),
        }
        for at in order[:2]
    ]
    long = {"query": "q", "documents": ["one" + " x" * 99]}
    assert http.post("/v1/rerank", json=long).status_code == 400
    (cut,) = http.post("/v1/rerank", json=long | {"truncate_prompt_tokens": 7}).json()["results"]
    assert cut["relevance_score"] == pytest.approx(1 / (1 + np.exp(-logits[0])), abs=1e-5)

    rows = [{"text": "q", "text_pair": text, "label": int(at == order[1])} for at, text in enumerate(texts)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    scores = evaluate(run_config(base, data, tmp_path / "out", f"data.eval={data}"))["sequence-classification"]
    assert (scores["ndcg@10"], scores["mrr@10"]) == pytest.approx((1 / np.log2(3), 0.5))
