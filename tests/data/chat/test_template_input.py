"""Templates that take tools, arguments or reasoning in a form of their own."""

import pytest

from elm.data.chat.export import PortableTokenizer
from elm.data.notes import collecting
from tests.data.chat.test_rewrites import END, THINKING, chat_with
from tests.data.chat.test_template import CALLING, HEADER, TOOLS, chatml, replies, turns

PARTS = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ '[T]' + part.thinking + '[/T]' if part.type == 'thinking' else part.text }}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}" + HEADER + "{% endif %}"
)
OPENS = chatml("('<think>\n' if loop.last and m.role == 'assistant' else '') + m.content", prefill="<think>\n")
LOOPS_OVER_TOOLS = chatml(
    "m.content + (m.tool_calls[0].function | tojson if m.tool_calls else '')",
    before="{% for tool in tools %}{{ tool | tojson }}{% endfor %}",
)
# As Apertus's: bare schemas, arguments as text, and one turn that holds the call, the result and the answer.
ONE_TURN = (
    "{% for tool in tools or [] %}{{ 'type ' + tool.name }};{% endfor %}{% for m in messages %}"
    "{% if m.role == 'user' %}<|user|>{{ m.content }}<|/user|>{% elif m.role == 'tool' %}[{{ m.content }}]{% else %}"
    "{{ '<|im_start|>' if loop.previtem.role == 'user' }}{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<|call|>{{ call.function.name + call.function.arguments }}<|/call|>{% endfor %}"
    "{{ '<|im_end|>' if (closes if loop.last else loop.nextitem.role == 'user') }}{% endif %}{% endfor %}"
    "{{ '<|im_start|>' if add_generation_prompt }}"
)
CALL = {"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
CALLS = [CALLING[0], {"role": "assistant", "content": "", "tool_calls": [CALL]}, *CALLING[2:]]


def test_thinking_parts_are_rendered_as_transformers_renders_them(tokenizer):
    chat = chat_with(tokenizer, PARTS)
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "4"}]
    messages = [*turns("q"), {"role": "assistant", "content": parts}]
    expected = tokenizer.apply_chat_template(messages, return_dict=False)
    for given in (messages, THINKING):
        assert chat.encode(given).ids.tolist() == expected
        assert replies(chat, given) == [f"[T]Hm.[/T]4{END}"]


@pytest.mark.parametrize("messages", [THINKING, turns("q", "<think>\nHm.\n</think>\n\n4")])
def test_a_template_that_opens_the_reasoning_is_not_given_a_second_tag(tokenizer, messages):
    chat = chat_with(tokenizer, OPENS)
    prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True, tokenize=False)
    assert tokenizer.decode(chat.encode(messages).ids) == f"{prompt}Hm.\n</think>\n\n4{END}\n"
    assert replies(chat, messages) == [f"Hm.\n</think>\n\n4{END}"]


def test_a_template_that_fails_without_tools_trains(tokenizer):
    chat = chat_with(tokenizer, LOOPS_OVER_TOOLS)
    assert chat.encode(CALLS, TOOLS).ids.tolist() == tokenizer.apply_chat_template(CALLS, TOOLS, return_dict=False)
    assert replies(chat, CALLS, TOOLS) == ['{"name": "f", "arguments": {"a": 1}}' + END, f"done{END}"]
    assert replies(chat, turns("q", "4")) == [f"4{END}"]


@pytest.mark.parametrize("closes", [False, True])
def test_a_template_with_bare_tools_and_one_turn_for_all_trains(tokenizer, closes):
    tokenizer.add_tokens(["<|user|>", "<|/user|>", "<|call|>", "<|/call|>"], special_tokens=True)
    chat, call = chat_with(tokenizer, ONE_TURN, closes=closes), '<|call|>f{"a": 1}<|/call|>'
    text = f"type f;<|user|>go<|/user|><|im_start|>{call}[RESULT]done{END}"
    assert tokenizer.decode(chat.encode(CALLS, TOOLS).ids) == text
    assert replies(chat, CALLS, TOOLS) == [call, f"done{END}"]


@pytest.mark.parametrize("template", [PARTS, OPENS, LOOPS_OVER_TOOLS, ONE_TURN])
@pytest.mark.parametrize(("messages", "tools"), [(THINKING, None), (CALLS, TOOLS)])
def test_the_exported_template_writes_what_was_trained(tokenizer, tmp_path, template, messages, tools):
    chat = chat_with(tokenizer, template, closes=True)
    with collecting() as notes:
        ids = chat.rendered_ids(messages, tools)
    portable = PortableTokenizer.of(chat, notes.rewrites)
    assert portable.tokenizer.apply_chat_template(messages, tools=tools, return_dict=False) == ids
    portable.tokenizer.save_pretrained(tmp_path)
    portable.check_saved(tmp_path)
