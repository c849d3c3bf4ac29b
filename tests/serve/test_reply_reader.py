"""tests/peers/test_replies.py has the families whose real templates are at hand."""

from types import SimpleNamespace

import pytest

from elm.infer.requests.reply_syntax import ReplySyntax
from elm.serve.reply_reader import ReplyReader, Text
from tests.replies import TOOLS, read, splits

ARGUMENTS = '{"city": "</tool_call>é"}'
CALL = f'{{"name": "get_weather", "arguments": {ARGUMENTS}}}'
LLAMA = CALL.replace("arguments", "parameters")
MADE = ("get_weather", {"city": "</tool_call>é"})


def syntax_of(template="", own=None):
    return ReplySyntax(SimpleNamespace(chat_template=template, response_template=own))


@pytest.mark.parametrize(
    ("text", "reasoning", "content", "count"),
    [
        (f"<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>", "", "", 2),
        (f"Let me see.\n<tool_call>{CALL}</tool_call> And <tool_call>{CALL}", "", "Let me see. And", 2),
        (f"<tool_call>[{CALL}, {CALL}]</tool_call>", "", "", 2),
        (LLAMA, "", "", 1),
        (f"[TOOL_CALLS] [{CALL}, {CALL}]", "", "", 2),
        (f" [{CALL}]", "", "", 1),
        (f"<|python_tag|>{LLAMA}; {LLAMA}", "", "", 2),
        (f"<think>\n<tool_call>{CALL}</tool_call>?\n</think>\n\nNo.", f"<tool_call>{CALL}</tool_call>?", "No.", 0),
        (f"<think>a</think>\n{LLAMA}", "a", "", 1),
        (f"<think><tool_call>{CALL}</tool_call> but no", f"<tool_call>{CALL}</tool_call> but no", "", 0),
        (f"[TOOL_CALLS][{CALL}]\nDone [1].[TOOL_CALLS][{CALL}] ", "", "Done [1].", 2),
        (f"<tool_call>{CALL}\n<tool_call>{CALL}", "", "", 2),
        (f"functools[{CALL}, {CALL}]", "", "", 2),
        ('[get_weather(city="</tool_call>é")] Done.', "", "Done.", 1),
        (f"<think>\nI will ask.\n\n<tool_call>{CALL}</tool_call>", "I will ask.", "", 1),
        ('Hm <tool_call>{"name": "get_weather", "argu', "", None, 0),
        ("<tool_call>", "", None, 0),
        ('{"name": "get_weather", "parameters": {"ci', "", None, 0),
        ("[print(1)] or [get_weather(1)]", "", None, 0),
        ("[get_weather(1)]", "", None, 0),
        ("functools[0] is no call", "", None, 0),
        ('[{"name": "Ada"}]', "", None, 0),
        ('{"name": "Ada", "ag', "", None, 0),
        ("[1] says so [", "", None, 0),
        (" Write <think> so.\n", "", None, 0),
        ("<tool_call>{oops}</tool_call>", "", None, 0),
        ('<tool_call>{"name": "get_weather", "arguments": {"days": NaN}}</tool_call>', "", None, 0),
        (f"a < b, {CALL} <tool ", "", None, 0),
    ],
)
def test_any_model_may_think_and_call_in_json_and_all_else_stays_text(text, reasoning, content, count):
    for pieces in splits(text):
        assert read(syntax_of(), pieces) == (reasoning, text if content is None else content, [MADE] * count)


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("[TOOL_CALLS][THINK]", f"[THINK]Hm[/THINK]Ok[TOOL_CALLS]get_weather[CALL_ID]a1b2c3d4e[ARGS]{ARGUMENTS}"),
        (
            "<｜tool▁call▁begin｜>",
            "<think>Hm</think>Ok<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>get_weather\n"
            f"```json\n{ARGUMENTS}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        ),
        (
            "<|channel|>analysis",
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary<|message|>Ok<|end|>"
            f"<|start|>assistant<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{ARGUMENTS}",
        ),
        (
            "<|tool_call_argument_begin|>",
            "<think>Hm</think>Ok<|tool_calls_section_begin|><|tool_call_begin|>functions.get_weather:0"
            f"<|tool_call_argument_begin|>{ARGUMENTS}<|tool_call_end|><|tool_calls_section_end|>",
        ),
        (
            "invoke name=",
            '<think>Hm</think>Ok\n<minimax:tool_call>\n<invoke name="get_weather">\n'
            '<parameter name="city"></tool_call>é</parameter>\n</invoke>\n</minimax:tool_call>',
        ),
        (
            "seed:think <function=",
            "<seed:think>Hm</seed:think>Ok\n<seed:tool_call>\n<function=get_weather>\n"
            "<parameter=city></tool_call>é</parameter>\n</function>\n</seed:tool_call>",
        ),
        (
            "<|START_THINKING|><|START_ACTION|><|START_RESPONSE|>",
            "<|START_THINKING|>Hm<|END_THINKING|><|START_RESPONSE|>Ok<|END_RESPONSE|><|START_ACTION|>"
            f'[{{"tool_call_id": "0", "tool_name": "get_weather", "parameters": {ARGUMENTS}}}]<|END_ACTION|>',
        ),
        (
            "<|inner_prefix|><|tools_prefix|>",
            f'<|inner_prefix|>Hm<|inner_suffix|>Ok<|tools_prefix|>[{{"get_weather": {ARGUMENTS}}}]<|tools_suffix|>',
        ),
        ("<TOOLCALL>", f"<think>Hm</think>Ok\n\n<TOOLCALL>[{CALL}]</TOOLCALL>"),
        ("<|tool_call|><response>", f"<think>Hm</think><response>Ok<|tool_call|>[{CALL}]"),
        ("<|header_start|>", '<think>Hm</think>Ok<|python_start|>[get_weather(city="</tool_call>é")]<|python_end|>'),
    ],
)
def test_a_format_is_known_by_its_template_and_leaves_no_markup_wherever_it_is_cut(template, text):
    syntax = syntax_of(template)
    for pieces in splits(text):
        assert read(syntax, pieces) == ("Hm", "Ok", [MADE])
    for end in range(len(text)):
        reasoning, content, calls = read(syntax, [text[:end]], is_cut=True)
        assert ("Hm".startswith(reasoning), "Ok".startswith(content.strip())) == (True, True), text[:end]
        assert calls in ([], [MADE])


@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        ("<think>a b</thi", "a b", ""),
        ('Hm <tool_call>{"name": "get_weather", "argu', "", "Hm "),
        ("Hm <tool_call", "", "Hm "),
        ('{"name": "get_weather", "parameters": {"ci', "", ""),
        ('[get_weather(city="Par', "", ""),
        (f"<think>Say <tool_call>{CALL}</tool_call> or", f"Say <tool_call>{CALL}</tool_call> or", ""),
    ],
)
def test_the_length_limit_leaves_no_half_call_and_makes_none_of_reasoning(text, reasoning, content):
    for pieces in splits(text):
        assert read(syntax_of(), pieces, is_cut=True) == (reasoning, content, [])


DEFINITIONS = {"Days": {"type": "integer"}, "Place": {"properties": {}}, "Loop": {"$ref": "#/$defs/Loop"}}
XML = {
    "<function=": "<tool_call>\n<function=f>\n<parameter=v>\n{}\n</parameter>\n<parameter=w>\nz\n</parameter>\n"
    "</function>\n</tool_call>",
    "<arg_key>": "<tool_call>f<arg_key>v</arg_key><arg_value>{}</arg_value><arg_key>w</arg_key><arg_value>z</arg_value>"
    "</tool_call>",
    "invoke name=": '<invoke name="f"><parameter name="v">{}</parameter><parameter name="w">z</parameter></invoke>',
}
CLOSERS = "End with </parameter>, </arg_value>, then </function> or </invoke> or </tool_call> here."


def tools_with(schema):
    parameters = {"properties": {"v": schema, "w": {"type": "string"}}, "$defs": DEFINITIONS}
    return [{"type": "function", "function": {"name": "f", "parameters": parameters}}]


@pytest.mark.parametrize("template", XML)
@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, CLOSERS, CLOSERS),
        ({"$ref": "#/$defs/Days"}, "7", 7),
        ({"anyOf": [{"$ref": "#/$defs/Days"}, {"type": "null"}]}, "null", None),
        ({"enum": [0.5, 7]}, "0.5", 0.5),
        ({"enum": ["7", "8"]}, "7", "7"),
        ({"const": True}, "true", True),
        ({"allOf": [{"$ref": "#/$defs/Place"}]}, "{'lat': 1}", {"lat": 1}),
        ({"$ref": "#/$defs/Loop"}, "7", "7"),
    ],
)
def test_an_xml_value_is_whole_and_has_the_type_of_its_schema(template, schema, written, value):
    for pieces in splits(XML[template].format(written)):
        assert read(syntax_of(template), pieces, tools=tools_with(schema)) == ("", "", [("f", {"v": value, "w": "z"})])


@pytest.mark.parametrize(
    ("template", "text", "content", "values"),
    [
        ("<function=", '<function=f>{"v": "a"}</function> Done.', "Done.", ["a"]),
        ("<function=", "<function=f>v is a</function>", None, []),
        ("<function=", "<tool_call><function=f><parameter=v>a</parameter></tool_call>" * 2, "", ["a", "a"]),
        ("<function=", "<function=f><parameter=v>}\n</function> a</parameter></function>", "", ["}\n</function> a"]),
        ("<function=", "<function=f><parameter=v>a</parameter>", None, []),
        ("[TOOL_CALLS]", '[TOOL_CALLS]f[ARGS]{"v": "}"} Done.[TOOL_CALLS]f[ARGS]{"v": "b"}', "Done.", ["}", "b"]),
        ("<|tool_call|>", '<|tool_call|>[{"name": "f", "arguments": {"v": "a\nb"}}]\nDone.', "Done.", ["a\nb"]),
        ("<|tool_", "<|tool_call_start|>[f(v='a\nb')]<|tool_call_end|>", "", ["a\nb"]),
        ("<function_calls>", "<function_calls>f(v='a\nb')\nf(v='c')</function_calls>", "", ["a\nb", "c"]),
    ],
)
def test_a_loosely_written_call_is_read_or_returned_as_content(template, text, content, values):
    for pieces in splits(text):
        found = read(syntax_of(template), pieces, tools=tools_with({"type": "string"}))
        assert found == ("", text if content is None else content, [("f", {"v": value}) for value in values])


def test_the_prompt_may_have_opened_the_reasoning_or_begun_the_content():
    syntax = syntax_of("<think>")
    assert read(syntax, ["Hm\n</think>\n\nOk"], "assistant\n<think>\n") == ("Hm", "Ok", [])
    assert read(syntax, [" so</think>Ok"], "<think>Hm", begun="<think>Hm") == ("so", "Ok", [])
    assert read(syntax, [f" {CALL}"], "Write", begun="Write") == ("", f" {CALL}", [])


def test_without_tools_a_call_is_text_and_a_forced_one_never_is():
    text = f"<tool_call>{CALL}</tool_call> "
    assert read(syntax_of(), [text], tools=[]) == ("", text, [])
    for end in range(len(CALL) + 1):
        assert read(syntax_of(), [CALL[:end]], forced=True, is_cut=True) == ("", "", [MADE] * (end == len(CALL)))


def test_the_tokenizers_own_template_comes_first(capsys):
    call = {"open_pattern": r"@(?P<f>\w+)\(", "close": ")", "content": "kv-lines", "repeats": True}
    call["transform"] = {"function": {"name": "{f}", "arguments": "{content}"}}
    fields = {"thinking": {"open": "((", "close": "))"}, "tool_calls": call, "content": {"open": ">>", "close": "<<"}}
    syntax = syntax_of(own={"start_anchor": "assistant", "fields": fields})
    for pieces in splits("((Hm))>>Ok<<@get_weather(days: 3)"):
        assert read(syntax, pieces) == ("Hm", "Ok", [("get_weather", {"days": 3})])
    assert read(syntax_of(own={"fields": {}}), [LLAMA]) == ("", "", [MADE])
    assert "response_template cannot be used" in capsys.readouterr().err


def test_prose_and_whole_calls_are_not_held_back():
    syntax = syntax_of()
    reader = ReplyReader(syntax, syntax.opening("", None), TOOLS)
    assert reader.feed("Hello") == [Text("content", "Hello")]
    assert len(reader.feed(f"<tool_call>{CALL}</tool_call><tool_call>{CALL[:-1]}")) == 1


@pytest.mark.parametrize("start", ["", "<think>", '<tool_call>{"name": "get_weather", "arguments": {"city": "'])
def test_what_is_searched_for_each_piece_does_not_grow(start):
    syntax = syntax_of()
    reader = ReplyReader(syntax, syntax.opening("", None), TOOLS)
    for piece in [start, *["a } ] \n"] * 2000]:
        reader.feed(piece)
        assert len(reader._parser._buffer) + len(reader._parser._body) < 100
