"""The official clients against a real server, whose tiny model has learned one tool loop by heart."""

import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anthropic
import httpx
import openai
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.agent import CHAT, GREEDY, LOOP, MESSAGES, QUESTION, RESPONSES, SCHEMA, write_agent
from tests.serve.mixed import visit
from tests.servers import running_server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    settings = "inference={api_key: sesame, served_model_name: tiny, max_num_seqs: 8, max_num_batched_tokens: 16}"
    with running_server(write_agent(tmp_path_factory.mktemp("agent")), "loader.dtype=fp32", settings) as running:
        yield running


@pytest.fixture(scope="module")
def url(server):
    return server[1]


@pytest.fixture(scope="module")
def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="sesame", max_retries=0)


@pytest.fixture(scope="module")
def claude(url):
    return anthropic.Anthropic(base_url=url, api_key="sesame", max_retries=0)


@pytest.fixture(scope="module")
def http(url):
    with httpx.Client(base_url=url, headers={"x-api-key": "sesame"}, timeout=60, trust_env=False) as client:
        yield client


def events(reply, kind):
    """Each checked against the client's own type, which is made from the published spec."""
    blocks = [dict(line.split(": ", 1) for line in block.splitlines()) for block in reply.text.strip().split("\n\n")]
    parsed = [TypeAdapter(kind).validate_json(block["data"]) for block in blocks]
    assert [event.type for event in parsed] == [block["event"] for block in blocks]
    return parsed


@pytest.mark.parametrize("streams", [False, True])
def test_a_tool_loop_through_chat(client, streams):
    def ask(messages):
        if not streams:
            return client.chat.completions.create(**CHAT, messages=messages).choices[0]
        with client.chat.completions.stream(**CHAT, messages=messages) as stream:
            return stream.get_final_completion().choices[0]

    first = ask([QUESTION])
    (call,) = first.message.tool_calls
    assert (first.message.reasoning_content, first.message.content) == ("Ask.", "Wait.")
    assert (call.function.name, json.loads(call.function.arguments)) == ("temp", {"at": "Oslo"})
    last = ask([QUESTION, first.message, {"role": "tool", "tool_call_id": call.id, "content": "4"}])
    assert (last.message.reasoning_content, last.message.content) == ("Low.", "It is cold.")
    assert (first.finish_reason, last.finish_reason) == ("tool_calls", "stop")


@pytest.mark.parametrize("streams", [False, True])
def test_a_tool_loop_through_responses(client, streams):
    def ask(items):
        if not streams:
            return client.responses.create(**RESPONSES, input=items)
        with client.responses.stream(**RESPONSES, input=items) as stream:
            return stream.get_final_response()

    first = ask("Oslo?")
    reasoning, _, call = first.output
    assert (reasoning.content[0].text, first.output_text, call.arguments) == ("Ask.", "Wait.", '{"at": "Oslo"}')
    last = ask([QUESTION, *first.output, {"type": "function_call_output", "call_id": call.call_id, "output": "4"}])
    assert (last.output_text, last.status) == ("It is cold.", "completed")
    assert 0 < last.usage.output_tokens_details.reasoning_tokens < last.usage.output_tokens


@pytest.mark.parametrize("streams", [False, True])
def test_a_tool_loop_through_messages(claude, http, streams):
    def ask(messages):
        if not streams:
            return claude.messages.create(**MESSAGES, messages=messages, extra_body=GREEDY)
        with claude.messages.stream(**MESSAGES, messages=messages, extra_body=GREEDY) as stream:
            return stream.get_final_message()

    first = ask([QUESTION])
    thinking, text, call = first.content
    assert (thinking.thinking, text.text, call.input, first.stop_reason) == (
        "Ask.",
        "Wait.",
        {"at": "Oslo"},
        "tool_use",
    )
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "4"}
    turns = [QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    last = ask(turns)
    assert (last.content[-1].text, last.stop_reason) == ("It is cold.", "end_turn")
    prompt = {key: value for key, value in MESSAGES.items() if key != "max_tokens"}
    counted = claude.messages.count_tokens(**prompt, messages=turns).input_tokens
    chat = http.post("/tokenize", json={"messages": LOOP[:3], "tools": CHAT["tools"]}).json()
    assert counted == last.usage.input_tokens + last.usage.cache_read_input_tokens == chat["count"]


@pytest.mark.parametrize("limit", [80, 16])
def test_answers_and_events_have_the_published_types_also_when_a_call_is_cut(http, limit):
    body = RESPONSES | {"input": "Oslo?", "max_output_tokens": limit}
    whole = Response.model_validate(http.post("/v1/responses", json=body).json())
    stream = events(http.post("/v1/responses", json=body | {"stream": True}), ResponseStreamEvent)
    assert [event.sequence_number for event in stream] == list(range(len(stream)))
    assert (whole.output_text, len(whole.output)) == ("Wait.", 3 if limit == 80 else 2)
    assert (
        stream[-1].type
        == f"response.{whole.status}"
        == ("response.completed" if limit == 80 else "response.incomplete")
    )
    assert [event.item for event in stream if event.type.endswith("item.done")] == stream[-1].response.output

    body = MESSAGES | GREEDY | {"messages": [QUESTION], "max_tokens": limit}
    whole = Message.model_validate(http.post("/v1/messages", json=body).json())
    stream = events(http.post("/v1/messages", json=body | {"stream": True}), RawMessageStreamEvent)
    assert stream[-2].delta.stop_reason == whole.stop_reason == ("tool_use" if limit == 80 else "max_tokens")
    assert (stream[0].type, stream[-1].type, whole.content[1].text) == ("message_start", "message_stop", "Wait.")


def answer(http, **fields):
    reply = http.post("/v1/chat/completions", json=CHAT | {"messages": [QUESTION]} | fields).json()
    assert "choices" in reply, reply
    return reply["choices"][0]["message"] | reply["usage"]


def test_a_schema_or_a_forced_call_applies_after_the_reasoning(http):
    forced = answer(http, tool_choice="required")
    assert (forced["reasoning_content"], forced["content"], len(forced["tool_calls"])) == ("Ask.", None, 1)
    form = {"type": "json_schema", "json_schema": {"schema": SCHEMA | {"additionalProperties": False}}}
    for settings, reasoning in [({}, "Ask."), ({"reasoning_effort": "none"}, None)]:
        shaped = answer(http, response_format=form, **settings)
        assert (shaped.get("reasoning_content"), json.loads(shaped["content"])["at"] in "Oslo Rome") == (
            reasoning,
            True,
        )


@pytest.mark.parametrize(
    "constraint", [{"choice": ["no. 1", "no. 2"]}, {"regex": r"no\. [12]"}, {"grammar": 'root ::= "no. " ("1" | "2")'}]
)
def test_structured_outputs(http, constraint):
    reply = answer(http, structured_outputs=constraint)
    text = http.post("/v1/completions", json={"prompt": "a", "structured_outputs": constraint}).json()["choices"][0]
    assert reply["reasoning_content"] == "Ask."
    assert {reply["content"], text["text"]} <= {"no. 1", "no. 2"}


def test_a_budget_closes_the_reasoning(http):
    for more in ({}, {"structured_outputs": {"choice": ["yes"]}}):
        reply = answer(http, thinking_token_budget=2, **more)
        assert reply["reasoning_content"] == "A"
    assert reply["content"] == "yes"


def test_min_tokens_holds_off_end_tokens_and_stop_strings(http):
    plain = answer(http, messages=LOOP[:3])["completion_tokens"]
    assert answer(http, messages=LOOP[:3], min_tokens=plain - 1)["completion_tokens"] == plain
    assert answer(http, messages=LOOP[:3], min_tokens=plain)["completion_tokens"] > plain
    assert answer(http, messages=LOOP[:3], stop=".", min_tokens=6)["content"] == "It is cold"


def test_a_last_turn_is_continued(http, claude):
    begun = LOOP[3] | {"content": "It is"}
    assert answer(http, messages=[*LOOP[:3], begun], continue_final_message=True)["content"] == " cold."
    blocks = [{"type": "thinking", "thinking": "Ask.", "signature": ""}, {"type": "text", "text": "W"}]
    turns = [QUESTION, {"role": "assistant", "content": blocks}]
    reply = claude.messages.create(**MESSAGES, messages=turns, stop_sequences=["."], extra_body=GREEDY)
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("ait", "stop_sequence", ".")


def test_tokens_go_there_and_back_and_a_prompt_keeps_its_last_ones(http):
    text = "é, many words " * 100
    found = http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    assert found["count"] == len(found["token_strs"]) > found["max_model_len"]
    assert http.post("/detokenize", json={"tokens": found["tokens"]}).json() == {"prompt": text}
    for kept, count in [(7, 7), (-1, found["max_model_len"] - 16)]:
        bodies = {"prompt": text, "truncate_prompt_tokens": kept}, {"prompt": found["tokens"][-count:]}
        cut, given = (http.post("/v1/completions", json=body | GREEDY).json() for body in bodies)
        assert (cut["choices"], cut["usage"]["prompt_tokens"]) == (given["choices"], count)


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/responses", {"input": "a", "previous_response_id": "r"}, "previous_response_id.*stores no responses"),
        ("/v1/responses", {"input": "a", "store": True}, "store.*stores no responses"),
        ("/v1/responses", {"input": [{"type": "item_reference", "id": "m"}]}, "stores no responses"),
        ("/v1/responses", {"input": "a", "tools": [{"type": "web_search"}]}, "tools.0.type"),
        ("/v1/responses/r/cancel", {}, "stores no responses"),
        ("/v1/messages", {"messages": [QUESTION]}, "max_tokens"),
        ("/v1/messages", MESSAGES | {"messages": [QUESTION], "tool_choice": {"type": "tool", "name": "b"}}, "not list"),
        ("/v1/completions", {"prompt": "a", "structured_outputs": {"regex": "("}}, "structured_outputs cannot"),
        ("/v1/completions", {"prompt": "a", "structured_outputs": {"regex": "a", "choice": ["a"]}}, "give one of"),
        ("/v1/completions", {"prompt": "a", "min_tokens": 17}, "min_tokens is above"),
        ("/tokenize", {}, "either prompt or messages"),
        ("/detokenize", {"tokens": [10**30]}, "outside the vocabulary"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(http, path, body, message):
    reply = http.post(path, json=body)
    assert reply.status_code in (400, 404)
    assert re.search(message, reply.json()["error"]["message"])
    if "messages" in path:
        assert ErrorResponse.model_validate(reply.json()).error.type == "invalid_request_error"


def test_anthropics_client_knows_a_wrong_key(claude):
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        claude.with_options(api_key="wrong").messages.create(**MESSAGES, messages=[QUESTION])
    assert refusal.value.body["error"]["type"] == "authentication_error"


def test_mixed_requests_with_faults_and_hang_ups_get_right_answers_in_flat_memory(server, http):
    """ELM_MIXED_REQUESTS=10000 makes it a soak test."""
    count, resident = int(os.environ.get("ELM_MIXED_REQUESTS", 400)), []
    with ThreadPoolExecutor(32) as clients:
        for start in range(0, count, count // 4):
            list(clients.map(partial(visit, http), range(start, start + count // 4)))
            resident.append(int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(server[0].pid)])) / 1024)
    print(f"Resident MiB after each quarter: {resident}")
    assert resident[-1] - resident[1] < 20
    while "elm_sequences_running 0" not in (metrics := http.get("/metrics").text):
        assert server[0].poll() is None
    free, whole = (re.search(rf"^elm_kv_pages{name} (.*)", metrics, re.MULTILINE)[1] for name in ("_free", ""))
    assert free == whole
