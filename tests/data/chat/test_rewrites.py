"""Templates that would lose part of a conversation, and the exported ones that write it as training did."""

from unittest.mock import Mock

import pytest

from elm.data import Chat
from elm.data.chat.export import PortableTokenizer, rewrites_in
from elm.data.notes import collecting
from elm.errors import CheckpointError, DataError
from tests.data.chat.test_template import CALL, CALLING, INST, TOOLS, chatml, replies, turns

END = "<|im_end|>"
SYSTEM = {"role": "system", "content": "Be brief."}
THINKING = [*turns("q"), {"role": "assistant", "content": "4", "reasoning_content": "Hm."}]
STRIPS = chatml("m.content.split('</think>')[-1]")
# As Mistral v0.3's: no header, a system turn only before a question at the end, and ids of nine characters.
MISTRAL = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
    "{% if tools %}[TOOLS]{{ tools | tojson }}{% endif %}[INST] "
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content + '\n\n' }}{% endif %}"
    "{{ m.content }}[/INST]"
    "{% elif m.tool_calls %}[CALLS]{% for c in m.tool_calls %}"
    "{% if c.id | length != 9 %}{{ raise_exception('Bad id') }}{% endif %}"
    "{{ c.function | tojson }}{{ c.id }}{% endfor %}{{ eos_token }}"
    "{% elif m.role == 'tool' %}{% if m.tool_call_id | length != 9 %}{{ raise_exception('Bad id') }}{% endif %}"
    "[RESULT]{{ m.content }} {{ m.tool_call_id }}[/RESULT]"
    "{% else %} {{ m.content + eos_token }}{% endif %}{% endfor %}"
)


def chat_with(tokenizer, template, **variables):
    tokenizer.chat_template = template
    return Chat(tokenizer, variables)


@pytest.mark.parametrize(
    ("template", "trained"),
    [
        (chatml(), "<think>\nHm.\n</think>\n\n4"),
        (chatml("('(' + m.thinking + ')' if m.thinking else '') + m.content"), "(Hm.)4"),
    ],
)
def test_reasoning_is_trained_in_the_templates_own_field_or_as_text(tokenizer, template, trained):
    assert replies(chat_with(tokenizer, template), THINKING) == [trained + END]


def test_reasoning_that_the_template_drops_is_named_or_stops_the_run(tokenizer):
    chat = chat_with(tokenizer, STRIPS)
    for messages in (THINKING, turns("q", "<think>Hm.</think>3", "q", "4")):
        with collecting() as notes:
            assert replies(chat, messages)[-1] == f"4{END}"
        assert ["leaves out the reasoning" in message for message in notes.messages] == [True]
    with pytest.raises(DataError, match="removes the <think> reasoning of turn 2"):
        chat.encode(turns("q", "<think>Hm.</think>4"))


def test_reasoning_after_a_result_is_trained_where_replies_have_no_header(tokenizer):
    template = MISTRAL.replace("{% else %} ", "{% else %}{{ '[T]' + m.reasoning_content if m.reasoning_content }} ")
    assert replies(chat_with(tokenizer, template), [*CALLING[:3], THINKING[1]])[1] == f"[T]Hm. 4{END}"


def test_every_reply_ends_where_the_last_turn_ends_otherwise(tokenizer):
    tokenizer.eos_token = "<|endoftext|>"
    chat = chat_with(
        tokenizer,
        chatml().replace(f"{END}\n", "{{ eos_token if loop.last and m.role == 'assistant' else '<|im_end|>\n' }}"),
    )
    assert replies(chat, turns("a", "b", "c", "d")) == [f"b{END}", "d<|endoftext|>"]
    assert chat.stop_ids == {0, 2}


def test_a_reply_that_only_the_next_header_ends_is_trained_on_that_header(tokenizer):
    tokenizer.add_tokens(["<|user|>", "<|assistant|>"], special_tokens=True)
    template = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
    chat = chat_with(tokenizer, template + "{% if add_generation_prompt %}<|assistant|>{% endif %}")
    assert replies(chat, turns("a", "b", "c", "d")) == ["b<|user|>", "d<|user|>"]
    assert chat.stop_ids == {2, 320}
    assert chat.encode(turns("a", "b"), scored=True).ids.tolist() == chat.rendered_ids(turns("a", "b"))


def test_a_system_turn_stays_where_mistrals_prompt_has_it(tokenizer):
    chat, messages = chat_with(tokenizer, MISTRAL), [SYSTEM, *turns("a", "b", "c", "d")]
    prompt = tokenizer.apply_chat_template(messages[:-1], tokenize=False)
    assert "Be brief.\n\nc" in prompt and tokenizer.decode(chat.encode(messages).ids) == f"{prompt} d{END}"
    assert replies(chat, messages) == [f" b{END}", f" d{END}"]


@pytest.mark.parametrize(("given", "written"), [(None, "000000000"), ("call_0123456789abcdef01234567", "f01234567")])
def test_a_calls_id_is_fitted_to_mistrals_template(tokenizer, given, written):
    chat, messages = chat_with(tokenizer, MISTRAL), [dict(turn) for turn in CALLING]
    messages[1]["tool_calls"] = [{**CALLING[1]["tool_calls"][0], "id": given}]
    messages[2]["tool_call_id"] = given
    call = f'[CALLS]{{"name": "f", "arguments": {{"a": 1}}}}{written}{END}'
    assert replies(chat, messages, TOOLS) == [call, f" done{END}"]
    assert tokenizer.decode(chat.prompt_ids(messages[:3], TOOLS)).endswith(f"{call}[RESULT]RESULT {written}[/RESULT]")


@pytest.mark.parametrize("template", [chatml(), INST, MISTRAL, chatml("(m.thinking or '') + m.content")])
def test_the_exported_template_writes_what_was_trained(tokenizer, tmp_path, template):
    chat = chat_with(tokenizer, "\n{{ start }}" + template, start="it's 雪")
    call = {"function": {"name": "f", "arguments": {"a": "é<"}}}
    calling = {"role": "assistant", "content": "", "tool_calls": [call, call]}
    messages = [*[SYSTEM] * (template != INST), *THINKING, CALLING[0], calling, CALLING[2], *CALLING[2:]]
    with collecting() as notes:
        ids = chat.encode(messages, TOOLS).ids.tolist()
    portable = PortableTokenizer.of(chat, notes.rewrites)
    assert portable.tokenizer.apply_chat_template(messages, tools=TOOLS, return_dict=False) == ids
    assert {*rewrites_in(portable.tokenizer.chat_template)} == notes.rewrites
    portable.tokenizer.save_pretrained(tmp_path)
    portable.check_saved(tmp_path)

    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match="transformers"):
        portable.check_saved(tmp_path)


def test_a_model_that_is_trained_again_keeps_the_exported_template(tokenizer):
    exported = PortableTokenizer.of(chat_with(tokenizer, chatml()), ["tools"]).tokenizer
    with collecting() as notes:
        assert replies(Chat(exported), CALLING, TOOLS) == [CALL + END, f"done{END}"]
    assert PortableTokenizer.of(Chat(exported), notes.rewrites).tokenizer is exported


@pytest.mark.parametrize("ending", ["\n", ""])
def test_a_template_that_never_ends_a_reply_is_named(tokenizer, ending):
    template = "{% for m in messages %}[{{ m.role }}]{{ m.content + ending }}{% endfor %}"
    chat = chat_with(tokenizer, template + "{% if add_generation_prompt %}[assistant]{% endif %}", ending=ending)
    with collecting() as notes:
        assert replies(chat, turns("a", "1", "c", "2")) == [f"1{ending}", f"2{ending or END}"]
    assert ["writes no token at the end" in message for message in notes.messages] == [True]


def test_a_template_that_writes_the_time_passes_the_check_after_a_long_run(tokenizer, tmp_path, monkeypatch):
    day = ["Monday"]
    monkeypatch.setattr(
        "transformers.utils.chat_template_utils.datetime", Mock(now=lambda: Mock(strftime=lambda _: day[0]))
    )
    portable = PortableTokenizer.of(chat_with(tokenizer, "{{ strftime_now('%A') }}" + chatml()))
    day[0] = "Friday"
    portable.tokenizer.save_pretrained(tmp_path)
    portable.check_saved(tmp_path)
    assert tokenizer.decode(portable.samples[0].ids).startswith("Friday")


@pytest.mark.parametrize("messages", [THINKING, CALLING])
def test_an_exported_template_keeps_the_name_of_a_rewritten_turn(tokenizer, messages):
    chat = chat_with(tokenizer, chatml("(m.name + ': ' if 'name' in m else '') + m.content"))
    named = [turn | {"name": "bot"} if turn["role"] == "assistant" else turn for turn in messages]
    for conversation in (named, messages):
        with collecting() as notes:
            ids = chat.rendered_ids(conversation)
        exported = PortableTokenizer.of(chat, notes.rewrites).tokenizer
        assert notes.rewrites and ("bot: " in tokenizer.decode(ids)) == (conversation is named)
        assert exported.apply_chat_template(chat.for_template(conversation), return_dict=False) == ids
