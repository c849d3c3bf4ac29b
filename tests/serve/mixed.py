"""One of many requests to the agent's server: right, malformed at random, or abandoned."""

import copy
import json
import random
import socket
import time

from tests.agent import CHAT, GREEDY, LOOP, MESSAGES, QUESTION, RESPONSES

CALL = {"name": "temp", "arguments": '{"at": "Oslo"}'}
ITEMS = [
    QUESTION,
    {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Ask."}]},
    {"role": "assistant", "content": "Wait."},
    {"type": "function_call", "call_id": "a", **CALL},
    {"type": "function_call_output", "call_id": "a", "output": "4"},
]
BLOCKS = [
    {"type": "thinking", "thinking": "Ask."},
    {"type": "text", "text": "Wait."},
    {"type": "tool_use", "id": "a", "name": "temp", "input": {"at": "Oslo"}},
]
RESULT = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "4"}]}
TURNS = [QUESTION, {"role": "assistant", "content": BLOCKS}, RESULT]
FIRST, SECOND = "Ask.Wait.temp" + CALL["arguments"], "Low.It is cold."
# The route, the body, and the answer's texts in a row.
CASES = [
    ("/v1/chat/completions", CHAT | {"messages": [QUESTION]}, FIRST),
    ("/v1/chat/completions", CHAT | {"messages": LOOP[:3], "min_tokens": 2, "thinking_token_budget": 9}, SECOND),
    ("/v1/chat/completions", CHAT | {"messages": [QUESTION], "structured_outputs": {"choice": ["ok"]}}, "Ask.ok"),
    ("/v1/responses", RESPONSES | {"input": "Oslo?"}, FIRST),
    ("/v1/responses", RESPONSES | {"input": ITEMS}, SECOND),
    ("/v1/messages", MESSAGES | GREEDY | {"messages": [QUESTION], "tool_choice": {"type": "auto"}}, FIRST),
    ("/v1/messages", MESSAGES | GREEDY | {"messages": TURNS}, SECOND),
    ("/v1/completions", GREEDY | {"prompt": "temp<|im_start|>uOslo?<|im_end|><|im_start|>a", "stop": "t."}, "Ask.Wai"),
    ("/v1/messages/count_tokens", {"messages": [{"role": "user", "content": "123"}]}, "10"),
    ("/tokenize", {"messages": [{"role": "user", "content": "123"}], "continue_final_message": True}, "5"),
    ("/detokenize", {"tokens": [1, 2]}, "<|im_start|><|im_end|>"),
]
ODD = [None, True, -1, 0, 1.5, 10**30, "", "<think>", "\x00é", [], [None], [[]], [{}], {}, {"type": "text"}, {"a": []}]
TEXT_KEYS = ("reasoning_content", "thinking", "text", "content", "name", "arguments", "partial_json", "prompt")


def visit(http, number):
    chance = random.Random(number)
    (path, body, expected), fate = chance.choice(CASES), chance.random()
    streams = path.startswith("/v1") and "count" not in path and chance.random() < 0.5
    body = body | {"stream": True} if streams else body
    if fate < 0.1:
        return hang_up(http, path, body, chance)
    if fate < 0.4:
        reply = http.post(path, json=damaged(body, chance))
        assert reply.status_code in (200, 400, 404), (number, reply.text)
        return
    reply = http.post(path, json=body)
    assert reply.status_code == 200, (number, reply.text)
    assert (streamed_text(reply.text) if streams else whole_text(reply.json())) == expected, (number, reply.text)


def hang_up(http, path, body, chance):
    content = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nx-api-key: sesame\r\n"
    head += f"Content-Length: {len(content)}\r\n\r\n"
    with socket.create_connection((http.base_url.host, http.base_url.port)) as connection:
        connection.sendall((head + content[: chance.choice([None, None, 9])]).encode())
        time.sleep(chance.uniform(0, 0.05))


def damaged(body, chance):
    """One value, at any depth, is removed or replaced."""
    body = copy.deepcopy(body)
    holder, key = chance.choice(list(places(body)))
    if chance.random() < 0.2:
        del holder[key]
    else:
        holder[key] = chance.choice(ODD)
    return body


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def whole_text(reply):
    if count := reply.get("count", reply.get("input_tokens")):
        return str(count)
    return texts(reply.get("choices") or reply.get("output") or reply)


def streamed_text(stream):
    found = ""
    for event in (json.loads(line[6:]) for line in stream.splitlines() if line.startswith("data: {")):
        if isinstance(event.get("delta"), str):
            found += event["delta"]
        elif not event.get("type", "").endswith((".done", "completed")) and "response" not in event:
            found += texts(event).removesuffix("{}")
    return found


def texts(value):
    if not isinstance(value, dict):
        return "".join(map(texts, value)) if isinstance(value, list) else ""
    own = (value[key] if isinstance(value[key], str) else texts(value[key]) for key in TEXT_KEYS if key in value)
    others = (
        json.dumps(each) if key == "input" else texts(each) for key, each in value.items() if key not in TEXT_KEYS
    )
    return "".join([*own, *others])
