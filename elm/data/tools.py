"""Tools, calls and results written out as text in the Hermes form, for templates that would lose them."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from elm.data.messages import Message, Tool
from elm.errors import DataError

Render = Callable[..., str]

PROBE = "elm0probe"  # Nine letters and digits, as Mistral's templates demand of a call's id.
QUESTION: Message = {"role": "user", "content": "?"}
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": PROBE, "type": "function", "function": {"name": PROBE, "arguments": {"key": "elm1probe"}}}],
}
INSTRUCTIONS = (
    "You can call these tools:\n<tools>\n{}\n</tools>\n"
    'To call one, write <tool_call>{{"name": NAME, "arguments": ARGUMENTS}}</tool_call>.'
)


@dataclass(frozen=True)
class ToolSupport:
    """What a template writes by itself."""

    tools: bool
    calls: bool
    results: bool
    system: bool

    @classmethod
    def probe(cls, render: Render) -> "ToolSupport":
        def shows(text: str, messages: list[Message], tools: list[Tool] | None = None) -> bool:
            try:
                return text in render(messages, tools)
            except DataError:
                return False

        parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "?"}}, "required": []}
        tools = [{"type": "function", "function": {"name": PROBE, "description": "?", "parameters": parameters}}]
        result = {"role": "tool", "content": "elm2probe", "name": PROBE, "tool_call_id": PROBE}
        return cls(
            tools=shows(PROBE, [QUESTION], tools),
            calls=shows("elm1probe", [QUESTION, CALL], tools),
            results=shows("elm2probe", [QUESTION, CALL, result], tools),
            system=shows(PROBE, [{"role": "system", "content": PROBE}, QUESTION]),
        )

    def spell_out(self, messages: list[Message], tools: list[Tool] | None) -> list[Message]:
        """The conversation, with whatever the template would lose moved into its text."""
        spelled: list[Message] = []
        for index, message in enumerate(messages):
            if "tool_calls" in message and not self.calls:
                message = dict(message)
                calls = [f"<tool_call>{_json(call['function'])}</tool_call>" for call in message.pop("tool_calls")]
                message["content"] = "\n".join(filter(None, [message["content"], *calls]))
            elif message["role"] == "tool" and not self.results:
                # Results of parallel calls share a turn, since such templates often insist that roles alternate.
                earlier = spelled.pop()["content"] + "\n" if index and messages[index - 1]["role"] == "tool" else ""
                message = {"role": "user", "content": f"{earlier}<tool_response>{message['content']}</tool_response>"}
            spelled.append(message)
        if tools and not self.tools:
            listing, first = INSTRUCTIONS.format("\n".join(map(_json, tools))), spelled[0]
            if first["role"] == "system":
                spelled[0] = {**first, "content": f"{first['content']}\n\n{listing}"}
            elif first["role"] == "user" and not self.system:
                spelled[0] = {**first, "content": f"{listing}\n\n{first['content']}"}
            else:
                spelled.insert(0, {"role": "system", "content": listing})
        return spelled


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
