import json

import pytest

from elm.serve.tool_calls import ToolCallReader

CALL = '{"name": "f", "arguments": {"a": "</tool_call>é"}}'
LLAMA = CALL.replace("arguments", "parameters")


@pytest.mark.parametrize("size", [1, 5, 1000])
@pytest.mark.parametrize(
    ("text", "content", "count"),
    [
        (f"<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>", "", 2),
        (f"Let me see.\n<tool_call>{CALL}</tool_call> And <tool_call>{CALL}", "Let me see. And", 2),
        (f"<tool_call>[{CALL}, {CALL}]</tool_call>", "", 2),
        (LLAMA, "", 1),
        (f"[TOOL_CALLS] [{CALL}, {CALL}]", "", 2),
        (f" [{CALL}]", "", 1),
        ('[{"name": "Ada"}]', None, 0),
        ("[1] says so", None, 0),
        (f"<|python_tag|>{LLAMA}; {LLAMA}", "", 2),
        ('{"name": "Ada", "age": 3}', None, 0),
        ('Hm <tool_call>{"name": "f", "argu', None, 0),
        (f"a < b, {CALL} <tool ", None, 0),
    ],
)
def test_calls_are_found_and_all_else_stays_text(text, content, count, size):
    reader = ToolCallReader({"f"})
    sent = "".join(reader.feed(text[at : at + size]) for at in range(0, len(text), size))
    calls = list(reader.calls)  # Before the answer ends.
    assert sent + reader.finish() == (text if content is None else content)
    assert reader.calls == calls
    assert [json.loads(call["function"]["arguments"]) for call in calls] == [{"a": "</tool_call>é"}] * count


def test_prose_is_not_held_back():
    assert ToolCallReader({"f"}).feed("Hello") == "Hello"


def test_a_call_is_ready_while_the_next_is_still_written():
    reader = ToolCallReader({"f"})
    reader.feed(f"<tool_call>{CALL}</tool_call><tool_call>{CALL[:-1]}")
    (first,) = reader.calls
    reader.feed("}")
    assert [call["id"] == first["id"] for call in reader.calls] == [True, False]
