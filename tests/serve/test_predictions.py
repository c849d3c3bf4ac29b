"""Classifiers and embedders, from Python, the command line and the server."""

import base64
import json

import numpy as np
import pytest
from fastapi.testclient import TestClient

import elm
from elm.cli import main
from elm.formats.hf.export import export_model
from elm.serve.app import create_app
from tests.families import random_model, write_config

TEXTS = ["Count to 3.", "1 2 3 4 5 6 7 8"]


def served(folder, *overrides):
    config = elm.load_config(str(folder), "loader.dtype=fp32", *overrides)
    engine = elm.build_engine(config)
    return engine, TestClient(create_app(engine, config.inference, "tiny"))


def test_embeddings_follow_the_checkpoints_pooling_through_an_export(tmp_path, one_device):
    write_config(tmp_path, "bert")
    modules = [{"path": "1_Pooling", "type": "models.Pooling"}, {"path": "2_Normalize", "type": "models.Normalize"}]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    (tmp_path / "1_Pooling").mkdir()
    modes = {f"pooling_mode_{mode}": True for mode in ("cls_token", "max_tokens", "mean_tokens")}
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps(modes))
    export_model(random_model(tmp_path), elm.build_tokenizer(str(tmp_path)), tmp_path / "out")
    engine, http = served(tmp_path / "out")

    hidden = np.asarray(engine.model([engine.tokenizer.encode(TEXTS[0])]).last_hidden_state)[0]
    expected = np.concatenate([hidden[0], hidden.max(0), hidden.mean(0)])
    answer = http.post("/v1/embeddings", json={"model": "tiny", "input": TEXTS}).json()
    np.testing.assert_allclose(answer["data"][0]["embedding"], expected / np.linalg.norm(expected), atol=1e-5)
    assert answer["usage"]["prompt_tokens"] == sum(len(engine.tokenizer.encode(text)) for text in TEXTS)
    packed = http.post("/v1/embeddings", json={"input": TEXTS, "encoding_format": "base64"}).json()["data"][1]
    assert np.frombuffer(base64.b64decode(packed["embedding"]), "<f4").tolist() == answer["data"][1]["embedding"]
    for body in (
        {"input": []},
        {"input": [3] * 65},
        {"input": [999]},
        {"input": [1.5]},
        {"input": TEXTS, "dimensions": 3},
    ):
        assert http.post("/v1/embeddings", json=body).status_code == 400
    assert "Use /v1/embeddings" in http.post("/v1/completions", json={"prompt": "a"}).json()["error"]["message"]
    assert http.get("/v1/models").json()["data"][0]["max_model_len"] == 64


def test_a_classifier_answers_alike_everywhere(tmp_path, one_device, capsys):
    names = {"0": "no", "1": "maybe", "2": "yes"}
    write_config(tmp_path, "bert", architectures=["BertForSequenceClassification"], id2label=names)
    export_model(random_model(tmp_path), elm.build_tokenizer(str(tmp_path)), tmp_path / "out")
    engine, http = served(tmp_path / "out")
    logits = np.asarray(engine.model([engine.tokenizer.encode(TEXTS[0])]).logits)[0]
    first = http.post("/classify", json={"input": TEXTS}).json()["data"][0]
    assert first["label"] == names[str(logits.argmax())]
    assert first["probs"] == pytest.approx(np.exp(logits) / np.exp(logits).sum(), abs=1e-5)

    rows, answers = tmp_path / "rows.jsonl", tmp_path / "answers.jsonl"
    rows.write_text("".join(json.dumps({"text": text, "label": "no"}) + "\n" for text in TEXTS))
    command = ["generate", str(tmp_path / "out"), "loader.dtype=fp32"]
    assert not main([*command, "--input", str(rows), "--output", str(answers)])
    written = json.loads(answers.read_text().splitlines()[0])
    assert (written["reference"], written["logits"]) == ("no", first["logits"])
    assert main([*command, "--prompt", "a", "--temperature", "1"]) == 2
    assert "--temperature is for models that write" in capsys.readouterr().err
    assert not main([*command, "--prompt", "a", "--raw"])
    assert "--raw has no effect" in capsys.readouterr().err
