"""The form in which a chat template takes tools, arguments and reasoning, where that is not the usual one.

`templates/spelling/input.jinja` does the same inside an exported template. Change the two together.
"""

import json
import re
from dataclasses import dataclass
from functools import cached_property

from elm.data.messages import REASONING_FIELDS, Message, Tool
from elm.data.spelling import ANSWER, ARGUMENT, CALL, PROBE, QUESTION, TOOLS, Render, with_think_text
from elm.errors import DataError

TRAITS = ("needs_tool_list", "takes_bare_tools", "takes_json_arguments", "takes_thinking_parts", "opens_think")
_OPENING = re.compile(r"\A\s*<think>\s*")
_DOUBLED = re.compile(rf"<think>\s*<think>\s*{PROBE}")


@dataclass(frozen=True)
class TemplateInput:
    """Each property is found by rendering a small conversation, when it is first needed."""

    render: Render

    @cached_property
    def needs_tool_list(self) -> bool:
        """A template that loops over the tools fails on None."""
        return not self._try([QUESTION], None) and bool(self._try([QUESTION], []))

    @cached_property
    def takes_bare_tools(self) -> bool:
        """Apertus's template reads `tool.name`, and not `tool.function.name`."""
        return PROBE not in self._try([QUESTION], TOOLS) and PROBE in self._try([QUESTION], _bare(TOOLS))

    @cached_property
    def takes_json_arguments(self) -> bool:
        """Apertus's and DeepSeek's templates join the arguments to a string."""
        tools = _bare(TOOLS) if self.takes_bare_tools else TOOLS
        as_object, as_json = (self._try([QUESTION, call], tools) for call in (CALL, _with_json_arguments(CALL)))
        return ARGUMENT not in as_object and ARGUMENT in as_json

    @cached_property
    def takes_thinking_parts(self) -> bool:
        """Magistral's template reads reasoning from a part of the content. Others would print such a list."""
        with_fields = {**ANSWER, **dict.fromkeys(REASONING_FIELDS, PROBE)}
        with_part = self._with_usual_tools([QUESTION, _with_thinking_part({**ANSWER, "reasoning_content": PROBE})])
        is_printed = re.search(rf"""["']{PROBE}""", with_part)
        return PROBE in with_part and not is_printed and PROBE not in self._with_usual_tools([QUESTION, with_fields])

    @cached_property
    def opens_think(self) -> tuple[bool, bool]:
        """Whether it writes `<think>` before an earlier reply, and before the last, though the reply has its own."""
        reply = {**ANSWER, "content": with_think_text(PROBE, "!")}
        earlier, last = map(self._with_usual_tools, ([QUESTION, reply, QUESTION, ANSWER], [QUESTION, reply]))
        return bool(_DOUBLED.search(earlier)), bool(_DOUBLED.search(last))

    def fit(self, messages: list[Message], tools: list[Tool] | None) -> tuple[list[Message], list[Tool] | None]:
        if tools and self.takes_bare_tools:
            tools = _bare(tools)
        elif tools is None and self.needs_tool_list:
            tools = []
        return [self._fit(message, at == len(messages)) for at, message in enumerate(messages, 1)], tools

    def _fit(self, message: Message, is_last: bool) -> Message:
        if message["role"] != "assistant":
            return message
        if "tool_calls" in message and self.takes_json_arguments:
            message = _with_json_arguments(message)
        if _OPENING.match(text := message["content"]) and self.opens_think[is_last]:
            message = {**message, "content": _OPENING.sub("", text)}
        if message.get("reasoning_content") and self.takes_thinking_parts:
            message = _with_thinking_part(message)
        return message

    def _with_usual_tools(self, messages: list[Message]) -> str:
        return self._try(messages, [] if self.needs_tool_list else None)

    def _try(self, messages: list[Message], tools: list[Tool] | None) -> str:
        try:
            return self.render(messages, tools)
        except DataError:
            return ""


def _bare(tools: list[Tool]) -> list[Tool]:
    return [tool["function"] for tool in tools]


def _with_json_arguments(message: Message) -> Message:
    def written(function: Message) -> Message:
        return {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False, default=str)}

    return {
        **message,
        "tool_calls": [{**call, "function": written(call["function"])} for call in message["tool_calls"]],
    }


def _with_thinking_part(message: Message) -> Message:
    message = dict(message)
    thinking, content = {"type": "thinking", "thinking": message.pop("reasoning_content")}, message["content"]
    return {**message, "content": [thinking, *([{"type": "text", "text": content}] if content else [])]}
