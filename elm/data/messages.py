"""Turns and tools, from each way that people write them into the one form that chat templates read."""

import json
from collections.abc import Mapping
from typing import Any

from elm.errors import DataError

Message = dict[str, Any]
Tool = dict[str, Any]

ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
    "ipython": "tool",
}


def read_messages(turns: Any) -> list[Message]:
    turns = from_json(turns, "The conversation")
    if not isinstance(turns, list | tuple) or not turns:
        raise DataError("A conversation must be a list of one or more turns.")
    return [_read_message(turn, f"Turn {number}") for number, turn in enumerate(turns, 1)]


def read_tools(tools: Any) -> list[Tool] | None:
    """Tools in OpenAI's form. Their schemas stay as written."""
    tools = [from_json(tool, "A tool") for tool in _as_list(from_json(tools or [], "The list of tools") or [])]
    if not all(isinstance(tool, Mapping) for tool in tools):
        raise DataError("Tools must be a list of JSON schemas.")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None


def read_text(value: Any, name: str) -> str:
    """A string, a number, or a list of text parts."""
    if isinstance(value, str):
        return value
    if type(value) in (int, float) and value == value:  # NaN is how pandas writes a missing value.
        return str(value)
    if isinstance(value, list | tuple):
        return "".join(_read_part(part, name) for part in value)
    raise DataError(f"{name} must be text, and is {value!r:.60}.")


def from_json(value: Any, name: str) -> Any:
    """Structures may come as JSON text, as they must in a CSV cell."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise DataError(f"{name} is text that is not valid JSON: {error}.") from error


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _read_part(part: Any, name: str) -> str:
    text = part.get("text") if isinstance(part, Mapping) else None
    if not isinstance(text, str):
        raise DataError(f'{name} has a part that is not {{"type": "text", "text": ...}}: {part!r:.60}.')
    return text


def _read_message(turn: Any, name: str) -> Message:
    if not isinstance(turn, Mapping):
        raise DataError(f"{name} must have a role and content, and is {turn!r:.60}.")
    message = {key: value for key, value in turn.items() if value is not None}
    written = message.pop("role", message.pop("from", None))
    content = message.pop("content", message.pop("value", None))
    calls = message.pop("tool_calls", message.pop("function_call", None))
    if (role := str(written).strip().lower()) not in ROLES:
        raise DataError(f"{name} has the unknown role {written!r:.60}. Use system, user, assistant or tool.")
    if role == "function_call":
        content, calls = None, content
    if calls:
        if ROLES[role] != "assistant":
            raise DataError(f"{name} has tool calls, which only the assistant can make.")
        message["tool_calls"] = [_read_call(call, name) for call in _as_list(from_json(calls, f"{name}'s tool call"))]
    elif content is None:
        raise DataError(f"{name} has no content.")
    if ROLES[role] == "tool" and isinstance(content, Mapping):
        content = json.dumps(content, ensure_ascii=False)
    return {"role": ROLES[role], "content": "" if content is None else read_text(content, name), **message}


def _read_call(call: Any, name: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise DataError(f"{name} has a tool call with no name.")
    arguments = from_json(function.get("arguments") or {}, f"{name}'s list of arguments")
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
