"""Cross-encoders, causal rerankers and lower-casing, against sentence-transformers."""

import json

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Transformer
from sentence_transformers.cross_encoder.modules import LogitScore

import elm
from tests.checkpoints import write_llama
from tests.encoders import write_bert, write_embedder

pytestmark = pytest.mark.usefixtures("one_device")
QUERY, DOCUMENTS = "Who Won?", ["We did.", "A [SEP] Cat", "The home team did, late in a long game."]
TURN = "{{{{ (messages | selectattr('role', 'eq', '{}') | first).content{} }}}}"
SYSTEM = "{% if messages[0].role == 'system' %}{{ messages[0].contentPART }}{% endif %}"
END = " A{% if add_generation_prompt %}:{% endif %}"


def template(part=""):
    return f"{SYSTEM.replace('PART', part)}Q {TURN.format('query', part)} D {TURN.format('document', part)}{END}"


def assert_scores_match(folder):
    expected = CrossEncoder(str(folder)).predict([(QUERY, document) for document in DOCUMENTS])
    engine = elm.build_engine(elm.load_config(str(folder), "loader.dtype=fp32"))
    np.testing.assert_allclose(engine.rerank(QUERY, DOCUMENTS), expected, atol=1e-5)


def with_settings(file, **settings):
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


@pytest.mark.parametrize("chat_template", [None, template(), template("[0].text")])
@pytest.mark.parametrize("saved", [None, "plain", "prompt", "short", "lower"])
def test_a_cross_encoder(tmp_path, chat_template, saved):
    folder = write_bert(tmp_path / "model", "BertForSequenceClassification", ["score"])
    if chat_template:
        (folder / "chat_template.jinja").write_text(chat_template)
    if saved:
        prompt = {"prompts": {"rank": "Rank: "}, "default_prompt_name": "rank"}
        options = {"prompt": prompt, "short": {"max_length": 24}}.get(saved, {})
        CrossEncoder(str(folder), **options).save(str(folder := tmp_path / "saved"))
    if saved == "lower":
        with_settings(folder / "sentence_bert_config.json", do_lower_case=True)
    assert_scores_match(folder)


@pytest.mark.parametrize("false_token", [40, None])
def test_a_causal_reranker_with_its_modules(tmp_path, false_token):
    (write_llama(tmp_path / "model") / "chat_template.jinja").write_text(template())
    processing = {"chat_template": {"add_generation_prompt": True}}
    body = Transformer(str(tmp_path / "model"), transformer_task="text-generation", processing_kwargs=processing)
    body.max_seq_length = 36
    prompt = {"prompts": {"rank": "Rank: "}, "default_prompt_name": "rank"}
    CrossEncoder(modules=[body, LogitScore(30, false_token)], **prompt).save(str(tmp_path / "saved"))
    assert_scores_match(tmp_path / "saved")


def test_a_causal_reranker_with_only_its_template_scores_yes_against_no(tmp_path):
    (write_llama(tmp_path, vocab_size=322) / "chat_template.jinja").write_text(template())
    tokenizer = elm.build_tokenizer(str(tmp_path))
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save_pretrained(tmp_path)
    assert_scores_match(tmp_path)


def test_lower_casing(tmp_path):
    write_embedder(tmp_path)
    with_settings(tmp_path / "sentence_bert_config.json", do_lower_case=True)
    found = elm.build_engine(elm.load_config(str(tmp_path), "loader.dtype=fp32")).embed(DOCUMENTS)
    np.testing.assert_allclose(found, SentenceTransformer(str(tmp_path)).encode(DOCUMENTS), atol=1e-5)
