"""What the engines take from a checkpoint, and what they refuse. tests/peers has the same beside the real tools."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from starlette.testclient import TestClient

import elm
from elm.data import Chat
from elm.formats.checkpoint import open_checkpoint
from elm.formats.tensors import model_tensors
from elm.models.sentence_transformers import PairSettings
from elm.serve.app import create_app
from elm.tasks import describe
from elm.tasks.inputs import PairTemplate
from tests.checkpoints import write_llama
from tests.encoders import write_bert, write_embedder
from tests.families import random_model, write_config
from tests.tiny_configs import COMMON, DECODERS, HYBRIDS, NEWER

pytestmark = pytest.mark.usefixtures("one_device")
SMALL = "loader.dtype=fp32", "inference={max_num_seqs: 2, max_num_batched_tokens: 16}"
PAIR_TEMPLATE = (
    "Q: {{ (messages | selectattr('role', 'eq', 'query') | first).content }} "
    "D: {{ (messages | selectattr('role', 'eq', 'document') | first).content }} A:"
)


def engine_of(folder, *overrides):
    return elm.build_engine(elm.load_config(str(folder), *SMALL, *overrides))


def write_json(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))


def write_t5(folder):
    write_config(folder, "t5")
    tensors = {name: np.ascontiguousarray(value) for name, value in model_tensors(random_model(folder))}
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_an_added_token_is_generated_as_it_was_written(llama):
    config = elm.load_config(str(llama), *SMALL, "model.added_tokens=['Überweisung', 'é']")
    engine = elm.build_engine(config)
    (token,) = engine.tokenizer.encode("Überweisung")
    body = {"prompt": [5, token], "max_tokens": 2, "logit_bias": {token: 100}, "echo": True, "logprobs": 0}
    with TestClient(create_app(engine, config.inference, "tiny")) as http:
        choice = http.post("/v1/completions", json=body).json()["choices"][0]
        assert choice["text"] == "#" + 3 * "Überweisung"
        assert choice["logprobs"]["tokens"][1:] == 3 * ["Überweisung"]
        # The first byte of this character has the id of the added `é`.
        ids = engine.tokenizer.encode("雨 Überweisung, ü")
        assert http.post("/detokenize", json={"tokens": ids}).json()["prompt"] == "雨 Überweisung, ü"
    forced = elm.SamplingParams(structured_outputs={"choice": ["Überweisung ü"]}, logit_bias={token: 100})
    assert engine.generate("Hi", forced)[0].get_text() == "Überweisung ü"


@pytest.mark.parametrize(("settings", "temperature"), [({}, 0), ({"temperature": 0.7}, 0), ({"do_sample": True}, None)])
def test_an_encoder_decoder_samples_only_if_its_checkpoint_says_so(tmp_path, settings, temperature):
    write_json(write_t5(tmp_path), {"generation_config.json": settings})
    preprocessor = engine_of(tmp_path).preprocessor
    assert preprocessor.request("Hi", None).params.temperature == temperature
    assert preprocessor.request("Hi", elm.SamplingParams(temperature=0.5)).params.temperature == 0.5


def test_tied_tables_must_be_equal(tmp_path):
    tensors = load_file(write_t5(tmp_path) / "model.safetensors")
    copies = dict.fromkeys(("encoder.embed_tokens.weight", "decoder.embed_tokens.weight"), tensors["shared.weight"])
    save_file(tensors | copies, tmp_path / "model.safetensors")
    engine_of(tmp_path)
    copies["decoder.embed_tokens.weight"] = -tensors["shared.weight"]
    save_file(tensors | copies, tmp_path / "model.safetensors")
    with pytest.raises(elm.CheckpointError, match=r"decoder\.embed_tokens\.weight with other values than shared"):
        engine_of(tmp_path)


@pytest.mark.parametrize("family", ["phi3", "mixtral"])
def test_layer_types_change_nothing_in_a_family_that_has_none(tmp_path, family):
    config = COMMON | DECODERS[family] | {"model_type": family, "sliding_window": 5}
    stray = config | {"layer_types": ["full_attention"] * config["num_hidden_layers"]}
    assert {
        block.mixer.window for block in describe(open_checkpoint(str(tmp_path)).with_config(stray)).spec.blocks
    } == {5}


def test_an_override_that_transformers_would_overrule_is_refused(tmp_path):
    config = COMMON | (NEWER | HYBRIDS)["nemotron_h"] | {"model_type": "nemotron_h", "num_hidden_layers": 4}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(elm.ConfigError, match="num_hidden_layers has no effect, as nemotron_h derives it"):
        elm.build_model(elm.load_config(str(tmp_path), "model.config_overrides.num_hidden_layers=1"))


@pytest.mark.parametrize(
    ("kind", "override"),
    [
        ("BertModel", "model.task=sequence-classification"),
        ("BertModel", "model.task=question-answering"),
        ("BertForSequenceClassification", "model.num_labels=5"),
        ("BertForSequenceClassification", "model.task=token-classification"),
    ],
)
def test_a_head_that_would_be_random_is_refused(tmp_path, kind, override):
    with pytest.raises(elm.CheckpointError, match="would be random"):
        engine_of(write_bert(tmp_path, kind), override)


def test_lower_casing_leaves_special_tokens_alone(tmp_path):
    write_embedder(tmp_path)
    expected = engine_of(tmp_path).embed(["one [SEP] two"])
    write_json(tmp_path, {"sentence_bert_config.json": {"do_lower_case": True}})
    np.testing.assert_allclose(engine_of(tmp_path).embed(["One [SEP] TWO"]), expected, atol=1e-6)


def test_a_cross_encoder_reads_a_pair_through_its_template(tmp_path):
    (write_bert(tmp_path, "BertForSequenceClassification", ["score"]) / "chat_template.jinja").write_text(PAIR_TEMPLATE)
    engine = engine_of(tmp_path)
    logit = float(engine.model([engine.tokenizer.encode("Q: who D: me A:", add_special_tokens=False)]).logits[0, 0])
    assert engine.rerank("who", ["me"]) == pytest.approx([1 / (1 + np.exp(-logit))], abs=1e-6)
    assert engine.classify({"text": "who", "text_pair": "me"})[0].logits == pytest.approx([logit], abs=1e-6)


def test_a_causal_reranker_scores_one_token_against_another_after_its_whole_template(tmp_path):
    (write_llama(tmp_path) / "chat_template.jinja").write_text(PAIR_TEMPLATE)
    modules = [{"type": "modules.Transformer", "path": ""}, {"type": "modules.LogitScore", "path": "1_LogitScore"}]
    tokens = {"true_token_id": 30, "false_token_id": 40}
    write_json(tmp_path, {"modules.json": modules, "1_LogitScore/config.json": tokens})
    engine = engine_of(tmp_path)
    ids = engine.tokenizer.encode("Q: 1 D: 23 A:")
    logits = np.asarray(engine.model([ids]).logits)[0, -1]
    http = TestClient(create_app(engine, elm.load_config(str(tmp_path)).inference, "tiny"))
    body = {"query": "1", "documents": ["23", "23456"], "truncate_prompt_tokens": len(ids)}
    scores = [each["relevance_score"] for each in http.post("/v1/rerank", json=body).json()["results"]]
    assert scores == pytest.approx(2 * [1 / (1 + np.exp(logits[40] - logits[30]))], abs=1e-5)
    assert http.post("/v1/rerank", json=body | {"truncate_prompt_tokens": 4}).status_code == 400
    assert "Use /v1/rerank" in http.post("/v1/completions", json={"prompt": "a"}).text


def test_a_head_that_an_adapter_brings_is_enough(tmp_path):
    base, adapter = write_bert(tmp_path / "base"), tmp_path / "adapter"
    write_json(tmp_path, {"adapter/adapter_config.json": {"peft_type": "LORA", "r": 2, "lora_alpha": 2}})
    factors = {"lora_A": np.zeros((2, 32), np.float32), "lora_B": np.zeros((32, 2), np.float32)}
    path = "base_model.model.bert.encoder.layer.0.attention.self.query"
    tensors = {f"{path}.{name}.weight": value for name, value in factors.items()}
    overrides = "model.task=sequence-classification", f"model.adapter={adapter}"
    save_file(tensors, adapter / "adapter_model.safetensors")
    with pytest.raises(elm.CheckpointError, match="would be random"):
        engine_of(base, *overrides)
    head = {"weight": np.zeros((2, 32), np.float32), "bias": np.array([1, 3], np.float32)}
    tensors |= {f"base_model.model.classifier.{name}": value for name, value in head.items()}
    save_file(tensors, adapter / "adapter_model.safetensors")
    assert engine_of(base, *overrides).classify("a")[0].logits == [1, 3]


def test_a_chat_template_that_only_speaks_of_queries_and_documents_is_not_a_rerankers(llama):
    tokenizer = elm.build_tokenizer(str(llama))
    tokenizer.chat_template = "Answer the user's query from the documents." + tokenizer.chat_template
    assert PairTemplate.find(Chat(tokenizer), PairSettings(), required=False) is None
