"""Normalizing messages, their content parts and tools, from other tools' formats into the one that templates read."""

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

Message = dict[str, Any]
Tool = dict[str, Any]
ToolCall = dict[str, Any]

ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool_call": "assistant",
    "tool": "tool",
    "tool_response": "tool",
    "function": "tool",
    "observation": "tool",
    "ipython": "tool",
}
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
TOOL_FIELDS = ("tools", "functions", "tool_defs", "tool_definitions", "available_tools")
MEDIA_FIELDS = ("images", "image", "videos", "video", "audios", "audio")
BOOLEANS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
# Each tool's name for whether a turn is trained. torchtune's `masked` means the opposite.
_LOSS_FLAGS = ("weight", "loss_weight", "loss", "loss_mask", "step_loss_mask", "train", "training", "masked")
_PARTIAL_LOSS_FIELDS = ("train_detail", "training_detail", "loss_scale")


@dataclass
class Content:
    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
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


def read_calls(calls: object, name: str) -> list[ToolCall]:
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


def _read_call(call: Any, name: str) -> ToolCall:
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


def read_messages(turns: object) -> list[Message]:
    turns = from_json(turns, "The conversation")
    if not isinstance(turns, list | tuple) or not turns:
        raise DataError("A conversation must be a list of one or more turns.")
    messages: list[Message] = []
    for number, turn in enumerate(turns, 1):
        read = read_turn(turn, f"Turn {number}")
        if messages and _continues(messages[-1], turn, read[-1]):
            earlier = messages.pop()
            calls = [*earlier.get("tool_calls", ()), *read[-1]["tool_calls"]]
            read = [read[-1] | earlier | {"tool_calls": calls}]
        messages += read
    return messages


def _continues(earlier: Message, turn: Mapping[str, object], message: Message) -> bool:
    """ms-swift gives each call of a reply a turn of its own, after the reply's text."""
    is_call = str(turn.get("role", turn.get("from"))).strip().lower() == "tool_call" and not message["content"]
    is_alike = earlier["role"] == "assistant" and earlier.get("weight") == message.get("weight")
    return is_call and is_alike and "tool_calls" in message


def read_tools(tools: object) -> list[Tool] | None:
    """Return tools in OpenAI's format. Their schemas are not changed."""
    tools = [from_json(tool, "A tool") for tool in as_list(from_json(tools or [], "The list of tools") or [])]
    if not all(isinstance(tool, Mapping) for tool in tools):
        raise DataError("Tools must be a list of JSON schemas.")
    return [tool if "function" in tool else {"type": "function", "function": _function(tool)} for tool in tools] or None


def with_more_tools(tools: list[Tool] | None, schemas: object) -> list[Tool] | None:
    """Add those of `schemas` that are not among `tools` already."""
    more = [tool for tool in read_tools(schemas) or () if tool not in (tools or ())]
    if not all(isinstance(tool["function"], Mapping) and "name" in tool["function"] for tool in more):
        raise DataError("Tools must be a list of JSON schemas, each with a name.")
    return [*(tools or ()), *more] or None


def read_turn(turn: object, name: str) -> list[Message]:
    """Return the turn's message, preceded by any tool results among its parts. Untrained replies get `weight` 0."""
    if not isinstance(turn, Mapping):
        raise DataError(f"{name} must have a role and content, and is {turn!r:.60}.")
    fields = {key: value for key, value in turn.items() if value is not None}
    written = _take(fields, "role", "from")
    value = _take(fields, "content", "value")
    calls = _take(fields, "tool_calls", "function_call")
    if (role_name := str(written).strip().lower()) not in ROLES:
        raise DataError(f"{name} has the unknown role {written!r:.60}. Use system, user, assistant or tool.")
    role = ROLES[role_name]
    if role_name in ("function_call", "tool_call") and value:
        value, calls = None, value
    if value is None and not calls:
        raise DataError(f"{name} has no content.")
    if media := [key for key in MEDIA_FIELDS if not is_blank(fields.get(key))]:
        raise DataError(f"{name} has {media[0]}, but this model reads only text.")

    value = "" if value is None else value
    content = read_content(read_result(value) if role == "tool" else value, name)
    calls = content.calls + (read_calls(calls, name) if calls else [])
    if role != "assistant" and (calls or content.reasoning):
        raise DataError(f"{name} has {'tool calls' if calls else 'reasoning'}, which only the assistant can make.")
    if role == "assistant" and content.results:
        raise DataError(f"{name} is the assistant's, and has a tool's result among its parts. Give that its own turn.")
    if _is_untrained(fields, role, name):
        fields["weight"] = 0
    if calls:
        fields["tool_calls"] = calls
    if content.reasoning:
        fields["reasoning_content"] = f"{fields.get('reasoning_content', '')}{content.reasoning}"
    results = [_result_message(part, name) for part in content.results]
    return results if results and not content.text else [*results, {"role": role, "content": content.text, **fields}]


def reasoning_fields(message: Message) -> list[str]:
    keys = REASONING_FIELDS if message["role"] == "assistant" else ()
    return [key for key in keys if isinstance(message.get(key), str) and message[key].strip()]


def _take(fields: Message, key: str, alias: str) -> object:
    """Pop `key`, or else `alias`. If both have a value, `alias` stays and is reported as unused."""
    value = fields.pop(key, None)
    return fields.pop(alias, None) if value is None or (not value and fields.get(alias)) else value


def _is_untrained(fields: Message, role: str, name: str) -> bool:
    """Remove the loss flags from `fields`, and return True if they exclude this reply from the loss."""
    if partial := [key for key in _PARTIAL_LOSS_FIELDS if not is_blank(fields.get(key))]:
        raise DataError(f"{name} has {partial[0]}. A reply is trained in full or not at all, so remove that field.")
    verdicts = {}
    for key in _LOSS_FLAGS:
        if is_blank(flag := fields.pop(key, None)):
            continue
        if (is_set := BOOLEANS.get(str(flag).strip().lower())) is None:
            raise DataError(f"{name} has {key}: {flag!r:.40}. A reply is trained in full or not at all: give 1 or 0.")
        verdicts[is_set != (key == "masked")] = f"{key}: {flag!r}"
    if len(verdicts) > 1:
        raise DataError(f"{name} has both {verdicts[True]} and {verdicts[False]}. Remove one.")
    if role != "assistant" and True in verdicts:
        raise DataError(f"{name} is a {role} turn with {verdicts[True]}. Only replies are trained, so remove that.")
    return role == "assistant" and False in verdicts


def _result_message(part: Mapping[str, object], name: str) -> Message:
    turn = {key: value for key, value in part.items() if key not in ("type", "tool_use_id", "text")}
    link = {"tool_call_id": part["tool_use_id"]} if "tool_use_id" in part else {}
    return read_turn({"content": part.get("text"), **turn, **link, "role": "tool"}, name)[-1]


def _function(schema: Mapping[str, object]) -> Mapping[str, Any]:
    """Templates look for `parameters`, which Anthropic's form calls `input_schema`."""
    if "input_schema" not in schema or "parameters" in schema:
        return schema
    return {"parameters" if key == "input_schema" else key: value for key, value in schema.items()}
