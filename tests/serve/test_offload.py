"""The server in this process, so that a test can hold one request's work still."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest
from starlette.testclient import TestClient

import elm
from elm.data import tokens
from elm.serve.app import create_app
from elm.serve.limits import dumps
from elm.serve.routes.chat import ChatBody
from elm.serve.tool_calls import closed

SHORT = {"prompt": [5, 6], "max_tokens": 1}


@pytest.fixture(scope="module")
def http(llama):
    config = elm.load_config(str(llama), "loader.dtype=fp32", "inference={max_num_seqs: 8, max_num_batched_tokens: 16}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("elm.parallel.mesh.all_devices", lambda: jax.devices()[:1])
        engine = elm.build_engine(config)
    engine.runner.capacity.__dict__["buckets"] = (16,)  # One compile.
    with TestClient(create_app(engine, config.inference, "tiny")) as client:
        yield client


@pytest.mark.parametrize(
    ("stage", "body", "count"),
    [
        ("elm.infer.requests.preprocessor.head_of", {"prompt": "text"}, 40),
        ("elm.infer.sampling.grammar.Grammars.matcher", SHORT | {"response_format": {"type": "json_object"}}, 40),
        ("elm.serve.protocol.dumps", {"prompt": [5] * 30, "echo": True, "logprobs": 20}, 1),
    ],
)
def test_others_are_answered_while_requests_are_tokenized_compiled_or_serialised(http, monkeypatch, stage, body, count):
    begun, released = threading.Semaphore(0), threading.Event()

    def hold(*_):
        begun.release()
        assert released.wait(20)
        raise elm.RequestError("Released.")

    monkeypatch.setattr(stage, hold)
    with ThreadPoolExecutor(count) as clients:
        held = [clients.submit(http.post, "/v1/completions", json=body) for _ in range(count)]
        assert all(begun.acquire(timeout=20) for _ in held)
        assert http.get("/health").status_code == http.post("/v1/completions", json=SHORT).status_code == 200
        released.set()
    assert {reply.result().json()["error"]["message"] for reply in held} == {"Released."}


@pytest.mark.parametrize("chat", [False, True])
def test_a_long_prompt_is_refused_by_its_start(http, monkeypatch, chat):
    lengths, tokenize = [], tokens.tokenize
    monkeypatch.setattr(
        tokens, "tokenize", lambda tokenizer, text: lengths.append(len(text)) or tokenize(tokenizer, text)
    )
    text = "many words " * 200_000
    body = {"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text}
    reply = http.post(f"/v1/{'chat/' * chat}completions", json=body)
    assert "The prompt has more than that" in reply.json()["error"]["message"]
    assert 0 < sum(lengths) < len(text) / 100


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_grows_past_the_limit_is_ended(http, monkeypatch, stream):
    monkeypatch.setattr("elm.serve.service.MAX_REPLY_TOKENS", 100)
    body = SHORT | {"ignore_eos": True, "logprobs": 9, "stream": stream}
    assert "reply_too_large" not in http.post("/v1/completions", json=body | {"max_tokens": 10}).text
    assert "reply_too_large" in http.post("/v1/completions", json=body | {"max_tokens": 11}).text


def test_json_in_parts_is_the_same_json():
    value = {"a": [{"é": index / 3} for index in range(200)], "b": {"c": [None] * 128, "d": []}, "e": '"'}
    assert dumps(value) == json.dumps(value)


def test_reasoning_effort_reaches_a_template_by_the_name_that_it_knows():
    def variables(effort, template):
        return ChatBody(messages=[{}], reasoning_effort=effort).conversation().template_variables(template)

    assert variables("none", "{% if enable_thinking %}") == {"enable_thinking": False}
    assert variables("low", "{{ reasoning_effort }}") == {"reasoning_effort": "low"}
    assert variables("none", "") == variables(None, "{% if enable_thinking %}") == {}


def test_a_schema_that_allows_other_arguments_stays_open():
    named = {"properties": {"a": {}}}
    for schema in (named | {"additionalProperties": True}, {"allOf": [named, {"properties": {"b": {}}}]}):
        assert closed(schema) == schema
    free = closed({"properties": {"mapping": {"type": "object"}}, "required": ["unlisted"]})
    assert free["properties"] == {"mapping": {"type": "object"}, "unlisted": {}}
    assert free["additionalProperties"] is closed({})["additionalProperties"] is False
