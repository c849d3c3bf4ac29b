import json
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import jax
import numpy as np
import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from prometheus_client.parser import text_string_to_metric_families
from scipy.special import log_softmax

import elm
from elm.cli import main
from tests.checkpoints import write_llama
from tests.servers import running_server

KEY = {"Authorization": "Bearer sesame"}
CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "hi"}], "temperature": 0, "max_tokens": 20}
# Far longer than any test waits.
ENDLESS = {"prompt": "a", "max_tokens": 30_000, "ignore_eos": True}
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "unit": {"$ref": "#/$defs/unit"}},
    "required": ["ok", "unit"],
    "additionalProperties": False,
    "$defs": {"unit": {"enum": ["°C", "K"]}},
}
MALFORMED = [
    b"{",
    b"[]",
    b"\xff",
    b"[" * 5000,
    b'{"messages": [{"role": "user", "content": "\\ud800"}]}',
    b'{"messages": [{"role": "user", "content": "a"}], "top_p": NaN}',
    *(
        json.dumps(CHAT | change).encode()
        for change in (
            {"messages": []},
            {"messages": [{"role": "wizard", "content": "a"}]},
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            {"messages": [{"role": "user", "content": "7" * 33_000}]},
            {"max_tokens": 0},
            {"max_tokens": 10**30},
            {"temperature": 3},
            {"temprature": 1},
            {"stop": [""]},
            {"n": 100},
            {"logit_bias": {"320": 1}},
            {"top_logprobs": 2},
            {"modalities": ["audio"]},
            {"verbosity": "low"},
            {"reasoning_effort": "high"},
            {"add_generation_prompt": False},
            {"tool_choice": "required"},
            {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
            {"chat_template_kwargs": {"tools": 1}},
            {"response_format": {"type": "json_schema"}},
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "colour"}}}},
        )
    ),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("long"), max_position_embeddings=32768)


@pytest.fixture(scope="module")
def server(folder):
    settings = "api_key=sesame served_model_name=tiny max_num_seqs=8 max_num_batched_tokens=16 max_queued_requests=56"
    with running_server(folder, "loader.dtype=fp32", *(f"inference.{word}" for word in settings.split())) as running:
        yield running


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=server[1], headers=KEY, timeout=60, trust_env=False) as client:
        yield client


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server[1]}/v1", api_key="sesame", max_retries=0)


@pytest.fixture(scope="module")
def reference(folder):
    """The tokenizer, and log-probabilities from the training pass."""
    config = {"model": {"name_or_path": str(folder)}, "loader": {"dtype": "fp32"}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("elm.parallel.mesh.all_devices", lambda: jax.devices()[:1])
        model = elm.build_model(config)

    def log_probs(ids):
        return log_softmax(np.asarray(model(np.pad(ids, (0, 96 - len(ids)))[None]).logits)[0, : len(ids)], -1)

    return elm.build_tokenizer(config), log_probs


def greedy_text(reference, content, count):
    tokenizer, log_probs = reference
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    answer = []
    while len(answer) < count and 2 not in answer:
        answer.append(int(log_probs(prompt["input_ids"] + answer)[-1].argmax()))
    return tokenizer.decode(answer, skip_special_tokens=True).rstrip("\ufffd")


def metrics(http):
    families = text_string_to_metric_families(http.get("/metrics").text)
    return {sample.name: sample.value for family in families for sample in family.samples}


def wait_for(http, running):
    deadline = time.monotonic() + 3
    while (now := metrics(http))["elm_sequences_running"] != running or (not running and now["elm_sequences_waiting"]):
        assert time.monotonic() < deadline
    return now


def open_request(http, path, body):
    connection, content = socket.create_connection((http.base_url.host, http.base_url.port)), json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer sesame\r\n"
    head += f"Content-Length: {len(content)}\r\n\r\n"
    connection.sendall((head + content).encode())
    return connection


def events(text):
    *chunks, done = (block.removeprefix("data: ") for block in text.strip().split("\n\n"))
    assert done == "[DONE]"
    return list(map(json.loads, chunks))


def test_chat_whole_and_streamed_in_openais_types(client, http, reference):
    whole = ChatCompletion.model_validate(http.post("/v1/chat/completions", json=CHAT | {"stop": None}).json())
    assert whole.choices[0].message.content == greedy_text(reference, "hi", 20)
    *chunks, last = client.chat.completions.create(**CHAT, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "length")
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.prompt_tokens + 20)
    assert last.usage.prompt_tokens_details.cached_tokens == 16
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_curl_streams(server, reference):
    body = json.dumps(CHAT | {"stream": True, "n": 2, "logprobs": True})
    command = ["curl", "-sN", "-H", "Authorization: Bearer sesame", "-d", body, f"{server[1]}/v1/chat/completions"]
    choices = [ChatCompletionChunk(**chunk).choices[0] for chunk in events(subprocess.check_output(command, text=True))]
    for index in range(2):
        text = "".join(choice.delta.content or "" for choice in choices if choice.index == index)
        assert text == greedy_text(reference, "hi", 20)


def test_one_token_with_log_probabilities_from_text_parts(client, reference):
    tokenizer, log_probs = reference
    parts = [{"role": "user", "content": [{"type": "text", "text": "h"}, {"type": "text", "text": "i"}]}]
    reply = client.chat.completions.create(
        **CHAT | {"messages": parts}, max_completion_tokens=1, logprobs=True, top_logprobs=3
    )
    (entry,) = reply.choices[0].logprobs.content
    row = log_probs(tokenizer.apply_chat_template(CHAT["messages"], add_generation_prompt=True)["input_ids"])[-1]
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (1, "length")
    assert [top.logprob for top in entry.top_logprobs] == pytest.approx(np.sort(row)[:-4:-1], abs=1e-4)
    assert entry.token == bytes(entry.bytes).decode(errors="replace") == tokenizer.decode([row.argmax()])


def test_completions_echo_and_score_several_prompts(client, http, reference):
    tokenizer, log_probs = reference
    ids = tokenizer.encode("<|im_start|>é at")
    reply = client.completions.create(model="tiny", prompt=[ids, ids[:2]], n=2, max_tokens=0, echo=True, logprobs=1)
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    scores = reply.choices[1].logprobs
    assert (reply.choices[1].text, scores.tokens[:2]) == ("<|im_start|>é at", ["<|im_start|>", "bytes:\\xc3"])
    assert scores.text_offset[:4] == [0, 12, 13, 13]
    assert scores.token_logprobs[1:] == pytest.approx(log_probs(ids)[np.arange(len(ids) - 1), ids[1:]], abs=1e-4)
    plain = Completion.model_validate(http.post("/v1/completions", json={"prompt": "a", "ignore_eos": True}).json())
    assert plain.usage.completion_tokens == 16


def test_a_stop_string_over_several_tokens_is_never_sent(client, reference):
    text = greedy_text(reference, "hi", 20)
    for stop, expected, reason in (
        (text[5:11], text.partition(text[5:11])[0], "stop"),
        (text[-3:] + "!", text, "length"),
    ):
        choices = [chunk.choices[0] for chunk in client.chat.completions.create(**CHAT, stop=stop, stream=True)]
        assert ("".join(choice.delta.content or "" for choice in choices), choices[-1].finish_reason) == (
            expected,
            reason,
        )


def test_a_schema_and_a_forced_tool_hold_a_random_model(client):
    free = CHAT | {"temperature": 1, "max_tokens": 200, "n": 3, "seed": 0}
    allowed = [{"ok": ok, "unit": unit} for ok in (True, False) for unit in ("°C", "K")]
    form = {"type": "json_schema", "json_schema": {"name": "reading", "schema": SCHEMA}}
    for choice in client.chat.completions.create(**free, response_format=form).choices:
        assert (json.loads(choice.message.content) in allowed, choice.finish_reason) == (True, "stop")
    tools = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("log", "show")]
    named = {"type": "function", "function": {"name": "show"}}
    with client.chat.completions.stream(**free, tools=tools, tool_choice=named) as stream:
        streamed = stream.get_final_completion().choices
    whole = client.chat.completions.create(**free, tools=tools, tool_choice="required").choices
    for choice in streamed + whole:
        (call,) = choice.message.tool_calls
        assert (json.loads(call.function.arguments) in allowed, choice.finish_reason) == (True, "tool_calls")
        assert not choice.message.content
    assert {choice.message.tool_calls[0].function.name for choice in streamed} == {"show"}


def test_a_forced_call_has_only_the_declared_arguments(client, reference):
    nested = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    parameters = {"type": "object", "properties": {"a": nested}, "required": ["a"]}
    tools = [{"type": "function", "function": {"name": "log", "parameters": parameters}}]
    # The bias makes the model write a comma, and so another argument, wherever it may.
    eager = CHAT | {"max_tokens": 200, "logit_bias": {str(reference[0].convert_tokens_to_ids(",")): 100}}
    (call,) = client.chat.completions.create(**eager, tools=tools, tool_choice="required").choices[0].message.tool_calls
    assert json.loads(call.function.arguments) in ({"a": {"ok": True}}, {"a": {"ok": False}})


def test_fields_that_ask_for_what_is_done_anyway_are_accepted(http):
    harmless = {"modalities": ["text"], "verbosity": "medium", "reasoning_effort": "none"}
    harmless |= {"prompt_cache_retention": "in_memory", "add_generation_prompt": True}
    plain, full = (http.post("/v1/chat/completions", json=body).json() for body in (CHAT, CHAT | harmless))
    assert full["choices"] == plain["choices"]


def test_a_reply_past_the_limit_is_refused(http):
    body = {"prompt": [5] * 4000, "n": 64, "echo": True, "logprobs": 20}
    assert http.post("/v1/completions", json=body).json()["error"]["code"] == "reply_too_large"


def test_faults_have_openais_statuses_and_bodies(client, http):
    for content in MALFORMED:
        response = http.post("/v1/chat/completions", content=content)
        assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error"), content[:200]
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").chat.completions.create(**CHAT)
    with pytest.raises(openai.NotFoundError) as missing:
        client.chat.completions.create(**CHAT | {"model": "other"})
    assert (missing.value.code, missing.value.param) == ("model_not_found", "model")
    for foreign in {"Origin": "https://page.example"}, {"Host": "page.example"}:
        assert http.post("/v1/chat/completions", json=CHAT, headers=foreign).status_code == 403
    assert http.get("/v1/nothing").json()["error"]["message"] == "Not Found."
    assert http.get("/health", headers={"Authorization": ""}).status_code == 200
    for content in (b" " * 9 * 2**20, iter([b" " * 2**20] * 9)):
        assert http.post("/v1/completions", content=content).status_code == 413


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_gives_429_and_hanging_up_frees_it(http, stream):
    with open_request(http, "/v1/completions", ENDLESS | {"n": 64, "stream": stream}):
        wait_for(http, running=8)
        assert http.post("/v1/chat/completions", json=CHAT).status_code == 429
    now = wait_for(http, running=0)
    assert now["elm_kv_pages_free"] == now["elm_kv_pages"]
    assert http.post("/v1/chat/completions", json=CHAT).status_code == 200


def test_a_short_request_does_not_wait_for_one_with_many_answers(client, http, reference):
    with open_request(http, "/v1/completions", ENDLESS | {"n": 40}):
        wait_for(http, running=8)
        assert client.chat.completions.create(**CHAT).choices[0].message.content == greedy_text(reference, "hi", 20)
        assert wait_for(http, running=8)["elm_sequences_waiting"] > 30
    wait_for(http, running=0)


def test_500_mixed_requests_from_32_clients(http, reference):
    cases = [("many words " * count, 3 + count * 2) for count in range(7)]
    expected = [greedy_text(reference, *case) for case in cases]

    def visit(number):
        if number % 10 == 0:
            with open_request(http, "/v1/completions", ENDLESS | {"stream": number % 20 == 0}):
                return time.sleep(number % 7 / 100)
        if number % 10 == 5:
            assert (
                http.post("/v1/chat/completions", content=MALFORMED[number // 10 % len(MALFORMED)]).status_code == 400
            )
            return
        (content, count), streams = cases[number % 7], number % 3 == 0
        body = CHAT | {"messages": [{"role": "user", "content": content}], "max_tokens": count, "stream": streams}
        response = http.post("/v1/chat/completions", json=body)
        assert response.status_code == 200
        choices = [reply["choices"][0] for reply in (events(response.text) if streams else [response.json()])]
        assert "".join(c["delta" if streams else "message"].get("content", "") for c in choices) == expected[number % 7]

    with ThreadPoolExecutor(32) as clients:
        list(clients.map(visit, range(500)))
    now = wait_for(http, running=0)
    assert now["elm_kv_pages_free"] == now["elm_kv_pages"]


def test_a_taken_port_is_named(folder, http, one_device, capsys):
    assert main(["serve", str(folder), "--port", str(http.base_url.port)]) == 2
    assert "Choose another --host or --port" in capsys.readouterr().err


def test_sigterm_lets_running_requests_finish(server, http):
    """The last test, as it ends the server."""
    body = ENDLESS | {"max_tokens": 1000, "stream": True, "stream_options": {"include_usage": True}}
    with http.stream("POST", "/v1/completions", json=body) as response:
        server[0].terminate()
        assert events(response.read().decode())[-1]["usage"]["completion_tokens"] == 1000
    assert server[0].wait(10) == 0
