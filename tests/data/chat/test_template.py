import random

import numpy as np
import pytest

from elm.data import Chat
from elm.data.notes import Notes, collecting
from elm.errors import DataError

HEADER = "<|im_start|>assistant\n"


def chatml(content="m.content", before="", prefill=""):
    turns = "{% for m in messages %}<|im_start|>{{ m.role + '\n' + (" + content + ") }}<|im_end|>\n{% endfor %}"
    return before + turns + "{% if add_generation_prompt %}" + HEADER + prefill + "{% endif %}"


INST = (
    "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% elif m.role == 'assistant' %} {{ m.content + eos_token }}"
    "{% else %}{{ raise_exception('Only user and assistant') }}{% endif %}{% endfor %}"
)
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"type": "integer"}}}}}]
CALLING = [
    {"role": "user", "content": "go"},
    {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": '{"a": 1}'}}]},
    {"role": "tool", "content": "RESULT"},
    {"role": "assistant", "content": "done"},
]
CALL = '<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>'


def turns(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]


def replies(chat, messages, tools=None):
    ids, trained = chat.encode(messages, tools)
    runs = np.flatnonzero(np.diff(np.r_[0, trained, 0])).reshape(-1, 2)
    return [chat.tokenizer.decode(ids[start:end]) for start, end in runs]


@pytest.mark.parametrize(
    ("template", "written"),
    [
        (chatml(), lambda text: text),
        (chatml("m.content | trim"), str.strip),
        (chatml(before="<|im_start|>system\nyes no<|im_end|>\n"), lambda text: text),
        (chatml("m.content.split('</think>')[-1]"), lambda text: text.split("</think>")[-1]),
        (INST, lambda text: " " + text),
    ],
    ids=["plain", "trims", "adds-system", "drops-thoughts", "no-header"],
)
def test_exactly_the_replies_are_trained(tokenizer, template, written):
    tokenizer.chat_template = template
    chat, rng = Chat(tokenizer), random.Random(0)
    words = ["yes", " no", "\n", " ", "assistant", "雪", "🙂", "<think>x</think>y", HEADER, "<|im_end|>", " [/INST]"]
    for _ in range(100):
        contents = ["".join(rng.choices(words, k=rng.randint(0, 4))) for _ in range(2 * rng.randint(1, 3))]
        messages = turns(*contents)
        if "</think>" in contents[-1] and "</think>" not in written(contents[-1]):
            with pytest.raises(DataError, match=f"removes the <think> reasoning of turn {len(contents)}"):
                chat.encode(messages)
            continue
        assert replies(chat, messages) == [written(text) + "<|im_end|>" for text in contents[1::2]], contents
        assert chat.encode(messages).ids.tolist() == tokenizer.apply_chat_template(messages, return_dict=False)


def test_only_the_last_turn_keeps_its_thoughts(tokenizer):
    tokenizer.chat_template = chatml("m.content if loop.last else m.content.split('</think>')[-1]")
    messages = turns("q", "<think>a</think>b", "q", "<think>c</think>d")
    assert replies(Chat(tokenizer), messages) == ["b<|im_end|>", "<think>c</think>d<|im_end|>"]


def test_what_the_generation_prompt_supplies_is_not_trained(tokenizer):
    tokenizer.chat_template = chatml(prefill="{% if think %}<think>{% endif %}")
    messages = turns("q", "<think>a</think>b")
    assert replies(Chat(tokenizer, {"think": True}), messages) == ["a</think>b<|im_end|>"]
    assert tokenizer.decode(Chat(tokenizer).prompt_ids(turns("q"), think=True)).endswith("<think>")


def test_one_bos(tokenizer_with_bos):
    tokenizer_with_bos.chat_template = chatml(before="{{ bos_token }}")
    chat = Chat(tokenizer_with_bos)
    assert chat.prompt_ids(turns("q"))[:2] == chat.encode(turns("q", "a")).ids[:2].tolist() == [0, 1]


def test_text_parts_and_arguments_as_text(tokenizer):
    chat = Chat(tokenizer)
    parts = [{"type": "text", "text": "g"}, {"type": "text", "text": "o"}]
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}]}
    expected = tokenizer.apply_chat_template(
        [CALLING[0], call, CALLING[2]], tools=TOOLS, add_generation_prompt=True, return_dict=False
    )
    assert chat.prompt_ids([{"role": "user", "content": parts}, *CALLING[1:3]], TOOLS) == expected
    with collecting() as notes:
        assert replies(chat, CALLING, TOOLS) == [CALL + "<|im_end|>", "done<|im_end|>"]
    assert notes == Notes()


@pytest.mark.parametrize("template", [chatml(), INST])
def test_tools_are_written_as_text_where_the_template_would_lose_them(tokenizer, template, capsys):
    tokenizer.chat_template = template
    chat = Chat(tokenizer)
    whole, prompt = tokenizer.decode(chat.encode(CALLING, TOOLS).ids), chat.prompt_ids(CALLING[:3], TOOLS)
    assert '{"a": {"type": "integer"}}' in whole and "RESULT" in whole
    assert whole.startswith(tokenizer.decode(prompt))
    assert [text.strip() for text in replies(chat, CALLING, TOOLS)] == [CALL + "<|im_end|>", "done<|im_end|>"]
    assert capsys.readouterr().err.count("Hermes") == 1


def test_stop_ids_include_the_templates_own(tokenizer):
    tokenizer.eos_token = "<|endoftext|>"
    assert Chat(tokenizer).stop_ids == {0, 2}


@pytest.mark.parametrize(
    ("template", "messages", "cause"),
    [
        (INST, [{"role": "system", "content": "s"}, *turns("q", "a")], "Only user and assistant"),
        ("{{ ''.__class__.__mro__ }}", turns("q", "a"), "unsafe"),
        ("{% for", turns("q", "a"), "template failed"),
        (chatml("m.content if m.role != 'system' else ''"), [{"role": "system", "content": "s"}], "leaves out"),
        (None, turns("q", "a"), "model.chat_template"),
        (chatml(), [{"role": "bot", "content": "s"}], "unknown role 'bot'"),
        (chatml(), turns([{"type": "image_url"}], "a"), "Turn 1 has a part"),
        (chatml(), turns("q", "\ud83d"), "unpaired surrogate"),
        (chatml(), [], "one or more turns"),
    ],
)
def test_errors_are_named(tokenizer, template, messages, cause):
    tokenizer.chat_template = template
    with pytest.raises(DataError, match=cause):
        Chat(tokenizer).encode(messages)


def test_a_request_cannot_bring_its_own_template(tokenizer):
    with pytest.raises(DataError, match="cannot set chat_template"):
        Chat(tokenizer).prompt_ids(turns("q"), chat_template="{{ 1 }}")


def test_ms_swifts_turns_of_calls_join_their_reply(tokenizer):
    call = {"name": "f", "arguments": {"a": 1}}
    as_turn = {"role": "tool_call", "content": '{"name": "f", "arguments": {"a": 1}}'}
    theirs = [*turns("go", "Wait."), as_turn, as_turn, {"role": "tool_response", "content": "RESULT"}, CALLING[3]]
    usual = [CALLING[0], {"role": "assistant", "content": "Wait.", "tool_calls": [call, call]}, *CALLING[2:]]
    chat = Chat(tokenizer)
    assert chat.encode(theirs).ids.tolist() == chat.encode(usual).ids.tolist()
    assert replies(chat, theirs) == [f"Wait.{CALL}{CALL}<|im_end|>", "done<|im_end|>"]
