"""A reply that a real chat template has written parses back to its turn. TRL ships the templates."""

import json
import os
from importlib.resources import files
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers

from elm.data import Chat
from elm.data.chat.replies import shared_length
from elm.infer.requests.reply_syntax import ReplySyntax
from elm.serve.conversation import Conversation
from tests.replies import TOOLS, read, splits
from tests.tokenizer import write_tokenizer

QUESTION = {"role": "user", "content": "Weather?"}
THOUGHT = "Maybe <tool_call>x</tool_call>.\nNo."
CALLS = [{"city": 'São "P"\n 3 ', "days": 3, "more": {"a": [True, 1.5, "x"]}}, {"city": "7"}]
# Each template, with the token at which its model stops, and whether it writes reasoning and several calls.
TEMPLATES = {
    "qwen2_5": ("<|im_end|>", False, True),
    "qwen3": ("<|im_end|>", True, True),
    "qwen3_thinking_2507": ("<|im_end|>", True, True),
    "qwen3_coder": ("<|im_end|>", False, True),
    "qwen3_coder_v2": ("<|im_end|>", False, True),
    "qwen3_5_think": ("<|im_end|>", True, True),
    "nemotron_3_nano": ("<|im_end|>", True, True),
    "llama3_1": ("<|eot_id|>", False, False),
    "llama3_2": ("<|eot_id|>", False, False),
    "mistral_medium_3_5": ("<|im_end|>", True, True),
    "glm4moe": ("<|user|>", True, True),
    "glm4_7": ("<|user|>", True, True),
    "deepseekv3_v2": ("<｜end▁of▁sentence｜>", False, True),
    "deepseekv3_v5": ("<｜end▁of▁sentence｜>", False, True),
    "deepseekv4_1_flash": ("<｜end▁of▁sentence｜>", True, True),
    "gemma4_v10": ("<turn|>", True, True),
    "lfm2_2_5_v4": ("<|im_end|>", True, True),
    "olmo3_instruct": ("<|im_end|>", False, True),
    "gptoss": ("<|return|>", True, False),
    "muse_glimmer": ("<|eot|>", True, True),
}


@pytest.fixture(params=TEMPLATES)
def case(request, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(write_tokenizer(tmp_path))
    tokenizer.chat_template = files("trl").joinpath(f"chat_templates/{request.param}.jinja").read_text()
    return request.param, tokenizer


def turns_of(name):
    _, reasons, is_parallel = TEMPLATES[name]
    reasoning = THOUGHT if reasons else ""
    yield reasoning, "Sun,\n\nto {all} <of> us.", []
    yield reasoning, "", CALLS if is_parallel else CALLS[:1]
    if is_parallel and "muse" not in name:
        yield reasoning, "Let me see.", CALLS[1:]


def as_message(reasoning, content, calls, as_text):
    functions = [{"name": "get_weather", "arguments": json.dumps(each) if as_text else each} for each in calls]
    listed = [{"id": f"abcdefgh{at}", "type": "function", "function": each} for at, each in enumerate(functions)]
    fields = {"reasoning_content": reasoning, "tool_calls": listed}
    return {"role": "assistant", "content": content} | {key: value for key, value in fields.items() if value}


def test_a_reply_parses_back_to_its_turn_in_any_pieces(case):
    name, tokenizer = case
    syntax = ReplySyntax(tokenizer)

    def render(turns, **options):
        return tokenizer.apply_chat_template(turns, TOOLS, tokenize=False, enable_thinking=True, **options)

    prompt = render([QUESTION], add_generation_prompt=True)
    for reasoning, content, calls in turns_of(name):
        message = as_message(reasoning, content, calls, as_text="deepseekv3" in name)
        whole = render([QUESTION, message | ({"thinking": reasoning} if reasoning else {})])
        text = whole[shared_length(prompt, whole) :]
        for stop in (TEMPLATES[name][0], "<|call|>", "<|tool_response>"):
            text = text.partition(stop)[0]
        for pieces in splits(text):
            found = read(syntax, pieces, prompt)
            assert found == (reasoning, content, [("get_weather", each) for each in calls]), text
        for end in range(len(text)):
            cut = read(syntax, [text[:end]], prompt, is_cut=True)
            assert (reasoning.startswith(cut[0]), content.startswith(cut[1].strip())) == (True, True), text[:end]
            assert cut[2] == found[2][: len(cut[2])]


def test_what_elm_returns_can_be_sent_back(case):
    name, tokenizer = case
    chat, (_, reasons, _) = Chat(tokenizer), TEMPLATES[name]
    for content in (None, "Let me see."):
        message = as_message("Hmm, rain.", content, CALLS[1:], as_text=True)
        message["tool_calls"][0]["id"] = "call_" + "0123abcd" * 3
        result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Sunny"}
        conversation = Conversation([QUESTION, message, result], tools=TOOLS, thinking=True)
        prompt = conversation._rendered(chat, lambda turns, how: chat.prompt_text(turns, how.tools, **how.variables))
        after = prompt.rpartition("Weather?")[2]
        assert ("get_weather" in after, "Sunny" in after) == (True, True)
        assert "Hmm, rain." in after or not reasons


def test_the_listed_readings_of_loosely_written_calls():
    if not (folder := Path(os.environ.get("ELM_SHARED", ""), "faults")).is_dir():
        pytest.skip("ELM_SHARED does not name a folder with faults/ in it")
    syntax = ReplySyntax(SimpleNamespace(chat_template=(folder / "markers.jinja").read_text()))
    definitions = {"Level": {"type": "integer"}, "Box": {"type": "object"}}
    for case in map(json.loads, (folder / "replies.jsonl").read_text().splitlines()):
        parameters = {"properties": {"x": case["schema"]}, "$defs": definitions}
        tools = [{"type": "function", "function": {"name": "save", "parameters": parameters}}]
        after = "Saved it." if case["reply"].endswith("Saved it.") else ""
        expected = (case["reply"], []) if isinstance(case["expected"], str) else (after, [("save", case["expected"])])
        for pieces in splits(case["reply"]):
            assert read(syntax, pieces, tools=tools)[1:] == expected, case["name"]
