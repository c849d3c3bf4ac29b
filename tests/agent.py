"""A tiny model that has learned one tool loop by heart, and that loop's requests in each API."""

import jax
import pytest

import elm
from tests.checkpoints import write_llama
from tests.training_runs import run_config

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


def write_agent(folder):
    base = write_llama(folder / "base", vocab_size=328)
    tokenizer = elm.build_tokenizer(str(base))
    tokenizer.add_tokens(["<think>", "</think>", "[TOOL_CALLS]", "[ARGS]"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(base)
    config = run_config(base, "unused", folder, "trainer={max_training_steps: 60, learning_rate: 0.01, log_steps: 99}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("elm.parallel.mesh.all_devices", lambda: jax.devices()[:1])
        elm.build_trainer(config, [{"messages": LOOP, "tools": [TOOL]}]).train()
    return folder / "model"
