"""Tool calls in one form, from what models write, and the schema that forces one."""

import ast
import json
import re
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from transformers.utils.chat_parsing.content_parsers import parse_content

from elm.serve.argument_types import argument_types
from elm.serve.call_text import value_end, with_escaped_line_breaks
from elm.serve.closed_schema import closed

# Decoding removes the tag where it is a special token.
_PYTHON_TAG = "<|python_tag|>"
_BETWEEN = re.compile(rf"(?:[\s;]|{re.escape(_PYTHON_TAG)}|functools(?=\s*\[))*")
_PYTHON_START = re.compile(r"\[\s*(?P<name>[\w.-]+)\s*\(")
_CALL_START = re.compile(r'\[?\s*\{\s*(?:"type":\s*"function",\s*)?"name":\s*"(?P<name>[^"]*)(?P<end>"?)')
_NAME_KEYS, _ARGUMENT_KEYS = ("name", "tool_name"), ("arguments", "parameters", "args")

Functions = Mapping[str, Mapping[str, Any]]
"""Their declarations, by name."""


class Call(NamedTuple):
    id: str
    name: str
    arguments: dict[str, Any]

    @property
    def arguments_json(self) -> str:
        return json.dumps(self.arguments, ensure_ascii=False)

    def as_openai(self) -> dict[str, Any]:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments_json}}


def calls_in(value: Any, functions: Functions) -> list[Call]:
    """The calls in a parsed call or list of calls. Empty if any item is not a call."""
    calls = [_as_call(item, functions) for item in (value if isinstance(value, list) else [value])]
    return [call for call in calls if call] if all(calls) else []


def bare_openings(functions: Functions) -> tuple[str, ...]:
    """How calls without markup begin, white space aside: as Llama 3's JSON, Phi-4's, or a Python list."""
    return "{", "[{", _PYTHON_TAG, "functools[", *(f"[{name}(" for name in functions)


def read_bare_calls(text: str, functions: Functions, *, is_cut: bool) -> tuple[list[Call], str]:
    """The calls that the text begins with, and the rest. Without markup, only a known name makes a call."""
    calls: list[Call] = []
    end = 0
    while (start := _skip_between(text, end)) < len(text):
        if (after := value_end(text, start)) is None:
            return calls, "" if is_cut and _is_cut_call(text[start:], functions) else text[end:]
        kind = "python-call-list" if _PYTHON_START.match(text, start) else "json"
        try:
            found = calls_in(parse_content(with_escaped_line_breaks(text[start:after]), kind, {}), functions)
        except (ValueError, RecursionError):
            found = []
        if not found or any(call.name not in functions for call in found):
            return calls, text[end:]
        calls += found
        end = after
    return calls, "" if calls or is_cut else text


def calls_schema(functions: list[dict[str, Any]]) -> dict[str, Any]:
    """The JSON schema of one call to any of the functions."""
    options = []
    for number, function in enumerate(functions):
        # An `$id` keeps the references of each function's schema pointing into that schema.
        arguments = {"type": "object", **closed(function.get("parameters") or {})}
        fields = {"name": {"const": function["name"]}, "arguments": {**arguments, "$id": f"urn:tool:{number}"}}
        options.append(
            {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
        )
    return {"anyOf": options}


def _skip_between(text: str, at: int) -> int:
    match = _BETWEEN.match(text, at)
    assert match is not None
    return match.end()


def _is_cut_call(text: str, functions: Functions) -> bool:
    if start := _PYTHON_START.match(text):
        return start["name"] in functions
    if (start := _CALL_START.match(text)) is None:
        return len(compact := "".join(text.split()).removeprefix("[")) > 1 and '{"name":'.startswith(compact)
    return start["name"] in functions if start["end"] else any(name.startswith(start["name"]) for name in functions)


def _as_call(value: Any, functions: Functions) -> Call | None:
    function = value.get("function", value) if isinstance(value, dict) else None
    if not isinstance(function, dict):
        return None
    name = next((function[key] for key in _NAME_KEYS if key in function), None)
    arguments: Any = next((function[key] for key in _ARGUMENT_KEYS if key in function), {})
    if name is None and len(function) == 1:  # Apertus writes {NAME: ARGUMENTS}.
        ((name, arguments),) = function.items()
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else {} if arguments is None else arguments
        if not isinstance(name, str) or not isinstance(arguments, dict):
            return None
        if "function" in value:
            types = argument_types(functions.get(name, {}))
            arguments = {key: _as_declared(given, types.get(key, [])) for key, given in arguments.items()}
        json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return None
    own_id = value.get("id") if "function" in value else None
    return Call(own_id if isinstance(own_id, str) else f"call_{uuid.uuid4().hex[:24]}", name, arguments)


def _as_declared(given: Any, types: list[str]) -> Any:
    """The parser has cast XML's text to the declared types, but it does not read Python's literals."""
    is_literal = isinstance(given, str) and given.startswith(("{", "["))
    if is_literal and "string" not in types and ("object" in types or "array" in types):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return json.loads(json.dumps(parse(given)))
    return given
