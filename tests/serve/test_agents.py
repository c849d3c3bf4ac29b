"""The official clients against a real server, whose tiny model has learned one tool loop by heart."""

import json
import re

import anthropic
import httpx
import jax
import openai
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

import elm
from tests.checkpoints import write_llama
from tests.runs import run_config
from tests.servers import running_server

# The markers are special tokens, which decoding would skip.
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role[0] }}"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}"
    "[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}{% endfor %}"
    "<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>a{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
SCHEMA = {"type": "object", "properties": {"at": {"enum": ["Oslo", "Rome"]}}, "required": ["at"]}
TOOL = {"name": "temp", "parameters": SCHEMA}
QUESTION = {"role": "user", "content": "Oslo?"}
CALL = {"function": {"name": "temp", "arguments": {"at": "Oslo"}}}
LOOP = [
    QUESTION,
    {"role": "assistant", "reasoning_content": "Ask.", "content": "Wait.", "tool_calls": [CALL]},
    {"role": "tool", "content": "4"},
    {"role": "assistant", "reasoning_content": "Low.", "content": "It is cold."},
]
CHAT = {"model": "tiny", "temperature": 0, "max_tokens": 80, "tools": [{"type": "function", "function": TOOL}]}
RESPONSES = {"model": "tiny", "temperature": 0, "max_output_tokens": 80, "tools": [{"type": "function", **TOOL}]}
MESSAGES = {"model": "tiny", "max_tokens": 80, "thinking": {"type": "adaptive"}}
MESSAGES["tools"] = [{"name": "temp", "input_schema": SCHEMA}]
GREEDY = {"temperature": 0}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    base = write_llama(folder / "base", vocab_size=328)
    tokenizer = elm.build_tokenizer(str(base))
    tokenizer.add_tokens(["<think>", "</think>", "[TOOL_CALLS]", "[ARGS]"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(base)
    config = run_config(base, "unused", folder, "trainer={max_training_steps: 60, learning_rate: 0.01, log_steps: 99}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("elm.parallel.mesh.all_devices", lambda: jax.devices()[:1])
        elm.build_trainer(config, [{"messages": LOOP, "tools": [TOOL]}]).train()
    settings = "inference={api_key: sesame, served_model_name: tiny, max_num_seqs: 8, max_num_batched_tokens: 16}"
    with running_server(folder / "model", "loader.dtype=fp32", settings) as (_, address):
        yield address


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
