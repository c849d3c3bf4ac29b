"""The content of a message: text, or a list of parts such as text, reasoning, tool calls and tool results."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from elm.data.notes import note
from elm.errors import DataError

_TEXT_TYPES = ("text", "input_text", "output_text")
_REASONING_TYPES = ("reasoning", "thinking", "reasoning_text")
_CALL_TYPES = ("tool_call", "tool_use", "function_call")
_MEDIA_WORDS = ("image", "audio", "video")
_TEXT_KEYS = ("text", "value", "content", "thinking", "reasoning")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_CALL_KEYS = ("id", "type", "index", "function", "name")


@dataclass
class Content:
    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Mapping[str, Any]] = field(default_factory=list)
    """Tool results, which Anthropic's format puts in a user turn."""


def read_content(value: object, name: str) -> Content:
    if isinstance(value, str):
        return Content(value)
    if type(value) in (int, float) and value == value:  # NaN is how pandas writes a missing value.
        return Content(str(value))
    if not isinstance(value, list | tuple):
        raise DataError(f"{name} must be text, and is {value!r:.60}.")
    content = Content()
    for part in value:
        kind = str(part.get("type") or "text").lower() if isinstance(part, Mapping) else ""
        if kind in _TEXT_TYPES:
            content.text += _text_of(part, name)
        elif kind in _REASONING_TYPES:
            content.reasoning += _text_of(part, name)
        elif kind in _CALL_TYPES:
            is_wrapped = not part.keys() & {"name", "function"}
            calls = part.get(kind, part.get("value", part.get("text"))) if is_wrapped else part
            content.calls += read_calls(calls, name)
        elif kind == "tool_result":
            content.results.append(part)
        elif any(word in kind for word in _MEDIA_WORDS):
            cause = "elm reads no video" if "video" in kind else "only text is read here"
            raise DataError(f"{name} has a part of type {kind:.40}, but {cause}.")
        else:
            raise DataError(f"{name} has a part whose type is not text, reasoning or tool_call: {part!r:.60}.")
    return content


def read_text(value: object, name: str) -> str:
    """Read a string, a number or a list of text parts as text."""
    content = read_content(value, name)
    if content.reasoning or content.calls or content.results:
        raise DataError(f"{name} has reasoning, a tool call or a result among its parts. Only text can stand there.")
    return content.text


def read_result(value: object) -> Any:
    """Write a tool's structured result as JSON, unless it is a list of content parts."""
    is_parts = isinstance(value, list | tuple) and all(map(_is_part, value))
    if is_parts or not isinstance(value, list | tuple | Mapping | bool):
        return value
    return json.dumps(value, ensure_ascii=False, default=str)


def read_calls(calls: object, name: str) -> list[dict[str, Any]]:
    return [_read_call(call, name) for call in as_list(from_json(calls, f"{name}'s tool call"))]


def from_json(value: object, name: str) -> Any:
    """Parse `value` if it is a string, since a CSV cell can hold a structure only as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise DataError(f"{name} is text that is not valid JSON: {error}.") from error


def as_list(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def is_blank(value: object) -> bool:
    """Return True for None and for empty text, lists and objects. False and 0 are not blank."""
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}")
    return value is None or (isinstance(value, list | tuple | Mapping) and not value)


def _is_part(item: object) -> bool:
    if not isinstance(item, Mapping):
        return False
    kind = str(item.get("type", ""))
    if any(word in kind for word in _MEDIA_WORDS):
        return item.keys() <= {"type", kind, "value", "source", "data", "mimeType"}
    keys = item.keys() - {"type", "cache_control", "annotations"}
    is_text = (kind in _TEXT_TYPES and keys in ({"text"}, {"value"})) or (not kind and keys == {"text"})
    return is_text and all(isinstance(item[key], str) for key in keys)


def _text_of(part: Mapping[str, Any], name: str) -> str:
    key = next((key for key in _TEXT_KEYS if isinstance(part.get(key), str)), None)
    if key is None:
        raise DataError(f'{name} has a part that is not {{"type": "text", "text": ...}}: {part!r:.60}.')
    _note_others(part, ("type", key), "a turn's part")
    return part[key]


def _read_call(call: Any, name: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise DataError(f"{name} has a tool call with no name.")
    fields = {key: value for key, value in {**call, **function}.items() if not is_blank(value)}
    keys = [key for key in _ARGUMENT_KEYS if key in fields]
    others = sorted(map(str, fields.keys() - {*_CALL_KEYS, "call_id"}))
    if others and not keys and "arguments" not in function:
        raise DataError(f"{name} has a tool call with {others[0]!r:.40} and no arguments. Put them under `arguments`.")
    _note_others(fields, (*_CALL_KEYS, *keys[:1]), "a tool call")
    arguments = from_json(fields[keys[0]] or {}, f"{name}'s list of arguments") if keys else {}
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _note_others(fields: Mapping[str, object], used: tuple[str, ...], owner: str) -> None:
    for key, value in fields.items():
        if key not in used and not is_blank(value):
            note(f"The field {key!r:.40} of {owner} is not used.")
