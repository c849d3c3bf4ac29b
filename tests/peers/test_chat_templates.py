"""Every chat template that TRL ships, on one conversation with a system turn, reasoning, two rounds and a call."""

import re
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest

from elm.config.schema.model import ModelConfig
from elm.data import Chat
from elm.data.chat.export import PortableTokenizer
from elm.data.notes import collecting
from elm.errors import DataError
from elm.formats.tokenizer import load_tokenizer
from tests.tokenizer import write_tokenizer

TEMPLATES = sorted((Path(pytest.importorskip("trl").__file__).parent / "chat_templates").glob("*.jinja"))
PARAMETERS = {
    "type": "object",
    "properties": {"port": {"type": "string", "description": "SCHEMA"}},
    "required": ["port"],
}
TOOLS = [{"type": "function", "function": {"name": "get_tide", "description": "Tides.", "parameters": PARAMETERS}}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "get_tide", "arguments": {"port": "ARGUMENT"}}}
WHOLE = [
    {"role": "system", "content": "SYSTEM"},
    {"role": "user", "content": "QUESTION1"},
    {"role": "assistant", "content": "ANSWER1", "reasoning_content": "THOUGHT1"},
    {"role": "user", "content": "QUESTION2"},
    {"role": "assistant", "content": "", "reasoning_content": "THOUGHT2", "tool_calls": [CALL]},
    {"role": "tool", "content": "RETURNED", "name": "get_tide", "tool_call_id": "abcdefghi"},
    {"role": "assistant", "content": "ANSWER3", "reasoning_content": "THOUGHT3"},
]
# For the templates that refuse a system turn or a tool's result.
PLAIN = [{"role": turn["role"], "content": turn["content"]} for turn in (*WHOLE[1:4], WHOLE[6])]
# What the real tokenizers have as tokens of their own.
SPECIAL = re.compile(
    r"<\|[\w\"]+\|>|<｜[^｜<>]+｜>|<\|\w+>|<\w+\|>|<\w+_of_\w+>|</?(?:think|tool_call|tool_response|assistant)>"
    r"|\[/?[A-Z_]{4,}\]"
)
# By each family's documentation: the token at which a reply stops, and the one at which a call does.
ENDS = {
    "cohere": ("<|END_OF_TURN_TOKEN|>",) * 2,
    "deepseek": ("<｜end▁of▁sentence｜>",) * 2,
    "diffusion_gemma|gemma4": ("<turn|>", "<|tool_response>"),
    "gemma": ("<end_of_turn>",) * 2,
    "glm": ("<|user|>", "<|observation|>"),
    "gptoss": ("<|end|>", "<|call|>"),
    "inkling": ("<|content_model_end_sampling|>",) * 2,
    "laguna": ("</assistant>",) * 2,
    "llama3": ("<|eot_id|>",) * 2,
    "mistral|tinyllama": ("</s>",) * 2,
    "muse": ("<|eot|>",) * 2,
    "phi3|phi4_mini": ("<|end|>",) * 2,
    "smolvlm|idefics": ("<end_of_utterance>",) * 2,
    "": ("<|im_end|>",) * 2,
}
LAST_ENDS = {"gptoss": "<|return|>", "olmo3": "</s>"}
HEADERS = ("<|im_start|>", "<|start_header_id|>", "<|turn>", "<start_of_turn>", "<|assistant|>", "[INST]", "[/INST]")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return load_tokenizer(ModelConfig(name_or_path=str(write_tokenizer(tmp_path_factory.mktemp("tokenizer")))))


def tokenizer_for(base, path):
    tokenizer = deepcopy(base)
    tokenizer.chat_template = path.read_text(encoding="utf-8")
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer.add_tokens(sorted(set(SPECIAL.findall(tokenizer.chat_template))), special_tokens=True)
    for messages in (WHOLE, PLAIN):  # Some templates put their tokens together from parts.
        tokenizer.add_tokens(sorted(set(SPECIAL.findall(rendering(tokenizer, messages)))), special_tokens=True)
    return tokenizer


def rendering(tokenizer, messages):
    try:
        return tokenizer.apply_chat_template(messages, tools=TOOLS if messages is WHOLE else None, tokenize=False)
    except Exception:
        return ""


def of_family(table, path, default=None):
    return next((value for names, value in table.items() if re.match(names, path.stem)), default)


@pytest.mark.parametrize("messages", [WHOLE, PLAIN], ids=["whole", "plain"])
@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_exactly_the_replies_and_their_ends_are_trained(base, path, messages):
    tokenizer, tools = tokenizer_for(base, path), TOOLS if messages is WHOLE else None
    chat, theirs = Chat(tokenizer), rendering(tokenizer, messages)
    if not theirs:
        pytest.skip("transformers does not render it")
    if "QUESTION1" not in theirs:  # It reads only lists of parts.
        with pytest.raises(DataError, match="does not write the turns' text"):
            chat.encode(messages, tools)
        return
    with collecting() as notes:
        ids, trained = chat.encode(messages, tools)
    text = tokenizer.decode(ids)
    runs = np.flatnonzero(np.diff(np.r_[0, trained, 0])).reshape(-1, 2)
    replies = [tokenizer.decode(ids[start:end]) for start, end in runs]

    turns = [(number, turn) for number, turn in enumerate(messages) if turn["role"] == "assistant"]
    assert len(replies) == len(turns), replies
    end, call_end = of_family(ENDS, path)
    for (number, turn), reply in zip(turns, replies, strict=True):
        assert turn["content"] in reply
        if thought := turn.get("reasoning_content"):
            assert thought in reply or (
                thought not in text and any("leaves out the reasoning" in m for m in notes.messages)
            )
        if "tool_calls" in turn:
            assert "get_tide" in reply and "ARGUMENT" in reply
        ends = {end, call_end} if "tool_calls" in turn else {end}
        ends |= {of_family(LAST_ENDS, path, end)} if number == len(messages) - 1 else set()
        assert reply.endswith(tuple(ends)), reply
        assert not re.search("SYSTEM|QUESTION|RETURNED|SCHEMA", reply) and not any(map(reply.count, HEADERS)), reply
    assert all(turn["content"] in text for turn in messages) and ("SCHEMA" in text) == bool(tools)

    # transformers writes the same ids with the exported template. GLM's leaves out the very last token.
    exported = PortableTokenizer.of(chat, notes.rewrites).tokenizer
    assert exported.chat_template == tokenizer.chat_template or notes.rewrites
    expected = exported.apply_chat_template(messages, tools=tools, return_dict=False)
    is_open = path.stem.startswith("glm") and "training" not in path.stem
    assert ids.tolist()[: -1 if is_open else None] == expected
