"""Probing what a chat template supports, and rewriting conversations so that the template loses nothing.

`templates/rewrites/` has the same rewrites in Jinja, for exported templates. Change the two together. Training does not
use the Jinja form, which tokenizes 9 to 19% slower.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from elm.data.chat.messages import REASONING_FIELDS, Message, Tool, reasoning_fields
from elm.data.notes import note, note_rewrite
from elm.errors import DataError

Render = Callable[..., str]

PROBE = "elm0probe"  # Nine letters and digits, as Mistral's templates demand of a call's id.
ARGUMENT, RETURNED = "elm1probe", "elm2probe"
QUESTION: Message = {"role": "user", "content": "?"}
ANSWER: Message = {"role": "assistant", "content": "!"}
SYSTEM: Message = {"role": "system", "content": PROBE}
_FUNCTION = {"type": "function", "function": {"name": PROBE, "arguments": {"key": ARGUMENT}}}
CALL: Message = {"role": "assistant", "content": "", "tool_calls": [{"id": PROBE, **_FUNCTION}]}
RESULT: Message = {"role": "tool", "content": RETURNED, "name": PROBE, "tool_call_id": PROBE}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "?"}}, "required": []}
TOOLS: list[Tool] = [{"type": "function", "function": {"name": PROBE, "description": "?", "parameters": _PARAMETERS}}]
INSTRUCTIONS = (
    "You can call these tools:\n<tools>\n{}\n</tools>\n"
    'To call one, write <tool_call>{{"name": NAME, "arguments": ARGUMENTS}}</tool_call>.'
)
ID_LENGTH = 9

TRAITS = ("needs_tool_list", "takes_bare_tools", "takes_json_arguments", "takes_thinking_parts", "opens_think")
_OPENING = re.compile(r"\A\s*<think>\s*")
_DOUBLED = re.compile(rf"<think>\s*<think>\s*{PROBE}")


def try_render(render: Render, messages: list[Message], tools: list[Tool] | None = None) -> str:
    """Return an empty string if the template rejects the conversation."""
    try:
        return render(messages, tools)
    except DataError:
        return ""


@dataclass(frozen=True)
class TemplateRewriter:
    """Rewrites what the template would drop. Each property renders a small conversation on first use."""

    render: Render
    source: str

    @cached_property
    def writes_tools(self) -> bool:
        return self._shows(PROBE, [QUESTION], TOOLS)

    @cached_property
    def writes_calls(self) -> bool:
        return self._shows(ARGUMENT, [QUESTION, CALL], TOOLS)

    @cached_property
    def drops_text_of_calls(self) -> bool:
        return self.writes_calls and not self._shows(RETURNED, [QUESTION, {**CALL, "content": RETURNED}], TOOLS)

    @cached_property
    def writes_results(self) -> bool:
        return self._shows(RETURNED, [QUESTION, CALL, RESULT], TOOLS)

    @cached_property
    def writes_system(self) -> bool:
        return self._shows(PROBE, [SYSTEM, QUESTION])

    @cached_property
    def forgets_system(self) -> bool:
        """Mistral v0.3's template writes the system turn only where the conversation ends with a question."""
        return self.writes_system and not self._shows(PROBE, [SYSTEM, QUESTION, ANSWER])

    @cached_property
    def needs_short_ids(self) -> bool:
        long_id = {**CALL, "tool_calls": [{"id": f"call_{PROBE}", **_FUNCTION}]}
        return self.writes_calls and not self._shows(ARGUMENT, [QUESTION, long_id], TOOLS)

    @cached_property
    def reasoning_field(self) -> str | None:
        return next((key for key in REASONING_FIELDS if self._shows(PROBE, [QUESTION, {**ANSWER, key: PROBE}])), None)

    @cached_property
    def takes_think_text(self) -> bool:
        """A template that knows `reasoning_content` and does not write it has its thinking switched off."""
        if self.reasoning_field or "reasoning_content" in self.source:
            return False
        return self._shows(PROBE, [QUESTION, {**ANSWER, "content": with_think_text(PROBE, "!")}])

    def writes_field(self, key: str, message: Message) -> bool:
        """Phi-4's and OLMo's templates read tools from the system turn."""
        turns = [{**SYSTEM, "content": "?", key: PROBE}, QUESTION]
        return message["role"] == "system" and isinstance(message[key], str) and self._shows(PROBE, turns)

    def with_reasoning(self, messages: list[Message]) -> list[Message]:
        """Move each reply's reasoning to the field that the template reads, or else into `<think>` text."""
        return [self._with_reasoning(message) for message in messages]

    def with_tools(self, messages: list[Message], tools: list[Tool] | None) -> list[Message]:
        """Write tools, calls and results that the template would drop as text, in Hermes format."""
        if not tools and not any("tool_calls" in message or message["role"] == "tool" for message in messages):
            return messages
        fitted = _with_short_ids(messages) if self.needs_short_ids else messages
        rewritten: list[Message] = []
        for index, message in enumerate(fitted):
            if "tool_calls" in message and not self.writes_calls:
                message = dict(message)
                calls = [f"<tool_call>{_json(call['function'])}</tool_call>" for call in message.pop("tool_calls")]
                message["content"] = "\n".join(filter(None, [message["content"], *calls]))
            elif message["role"] == "tool" and not self.writes_results:
                # Results of parallel calls share a turn, since such templates often insist that roles alternate.
                earlier = rewritten.pop()["content"] + "\n" if index and messages[index - 1]["role"] == "tool" else ""
                message = {"role": "user", "content": f"{earlier}<tool_response>{message['content']}</tool_response>"}
            rewritten.append(message)
        if tools and not self.writes_tools:
            listing, first = INSTRUCTIONS.format("\n".join(map(_json, tools))), rewritten[0]
            if first["role"] == "system":
                rewritten[0] = {**first, "content": f"{first['content']}\n\n{listing}"}
            elif first["role"] == "user" and not self.writes_system:
                rewritten[0] = {**first, "content": f"{listing}\n\n{first['content']}"}
            else:
                rewritten.insert(0, {"role": "system", "content": listing})
        if rewritten != fitted:
            note("The chat template has no place for tools, so they are written as text, in Hermes form.", always=True)
            note_rewrite("tools")
        if fitted != messages:
            note_rewrite("call_ids")
        return rewritten

    def with_system(self, messages: list[Message]) -> list[Message]:
        """Move a system turn that the template would drop into the last question, where its prompts have it."""
        system, *turns = messages
        questions = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
        if system["role"] != "system" or not questions or turns[-1]["role"] == "user" or not self.forgets_system:
            return messages
        if not system["content"].strip():
            return messages
        note_rewrite("system")
        last = questions[-1]
        turns[last] = {**turns[last], "content": f"{system['content']}\n\n{turns[last]['content']}"}
        return turns

    def _with_reasoning(self, message: Message) -> Message:
        given = reasoning_fields(message)
        if not given or self.reasoning_field in given:
            return message
        has_place = self.reasoning_field or (
            self.takes_think_text and not ("tool_calls" in message and self.drops_text_of_calls)
        )
        if not has_place:
            return message
        note_rewrite("reasoning")
        reasoning = message[given[0]]
        message = {key: value for key, value in message.items() if key not in given or value != reasoning}
        if self.reasoning_field:
            return {**message, self.reasoning_field: reasoning}
        note(f"The chat template has no place for {given[0]}, so it is written as <think> text.")
        return {**message, "content": with_think_text(reasoning, message["content"])}

    def _shows(self, text: str, messages: list[Message], tools: list[Tool] | None = None) -> bool:
        return text in try_render(self.render, messages, tools)


def with_think_text(reasoning: str, content: str) -> str:
    return f"<think>\n{reasoning.strip()}\n</think>" + (f"\n\n{content}" if content else "")


def _with_short_ids(messages: list[Message]) -> list[Message]:
    """A call with no id gets its number, and a result with none answers the next call in order."""
    ids: list[str] = []
    fitted, answered = [], 0
    for message in messages:
        if "tool_calls" in message:
            calls = []
            for call in message["tool_calls"]:
                ids.append(_short_id(call.get("id") or len(ids)))
                calls.append({**call, "id": ids[-1]})
            message = {**message, "tool_calls": calls}
        elif message["role"] == "tool":
            call_id = message.get("tool_call_id") or (ids[answered] if answered < len(ids) else answered)
            message = {**message, "tool_call_id": _short_id(call_id)}
            answered += 1
        fitted.append(message)
    return fitted


def _short_id(given: object) -> str:
    return str(given).rjust(ID_LENGTH, "0")[-ID_LENGTH:]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


@dataclass(frozen=True)
class TemplateInput:
    """Converts tools, arguments and reasoning to the format that the template reads."""

    render: Render

    @cached_property
    def needs_tool_list(self) -> bool:
        """A template that loops over the tools fails on None."""
        return not try_render(self.render, [QUESTION], None) and bool(try_render(self.render, [QUESTION], []))

    @cached_property
    def takes_bare_tools(self) -> bool:
        """Apertus's template reads `tool.name`, and not `tool.function.name`."""
        usual, bare = (try_render(self.render, [QUESTION], tools) for tools in (TOOLS, _bare(TOOLS)))
        return PROBE not in usual and PROBE in bare

    @cached_property
    def takes_json_arguments(self) -> bool:
        """Apertus's and DeepSeek's templates join the arguments to a string."""
        tools = _bare(TOOLS) if self.takes_bare_tools else TOOLS
        calls = CALL, _with_json_arguments(CALL)
        as_object, as_json = (try_render(self.render, [QUESTION, call], tools) for call in calls)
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
        """Whether the template adds a second `<think>` to an earlier reply, and to the last reply."""
        reply = {**ANSWER, "content": with_think_text(PROBE, "!")}
        earlier, last = map(self._with_usual_tools, ([QUESTION, reply, QUESTION, ANSWER], [QUESTION, reply]))
        return bool(_DOUBLED.search(earlier)), bool(_DOUBLED.search(last))

    def fit(self, messages: list[Message], tools: list[Tool] | None) -> tuple[list[Message], list[Tool] | None]:
        if tools and self.takes_bare_tools:
            tools = _bare(tools)
        elif tools is None and self.needs_tool_list:
            tools = []
        return [self._fit(message, number == len(messages)) for number, message in enumerate(messages, 1)], tools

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
        return try_render(self.render, messages, [] if self.needs_tool_list else None)


def _bare(tools: list[Tool]) -> list[Tool]:
    return [tool["function"] for tool in tools]


def _with_json_arguments(message: Message) -> Message:
    calls = [
        {**call, "function": {**call["function"], "arguments": _json(call["function"]["arguments"])}}
        for call in message["tool_calls"]
    ]
    return {**message, "tool_calls": calls}


def _with_thinking_part(message: Message) -> Message:
    message = dict(message)
    thinking, content = {"type": "thinking", "thinking": message.pop("reasoning_content")}, message["content"]
    return {**message, "content": [thinking, *([{"type": "text", "text": content}] if content else [])]}
