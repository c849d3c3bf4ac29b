"""Tool calls in one form, from what models write, and the schema that forces one."""

import ast
import json
import re
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from elm.serve.closed_schema import closed

# Decoding removes the tag where it is a special token.
_PYTHON_TAG = "<|python_tag|>"
BARE_OPENINGS = ("{", "[{", _PYTHON_TAG)
_BETWEEN = re.compile(rf"(?:[\s;]|{re.escape(_PYTHON_TAG)})*")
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


def read_bare_calls(text: str, functions: Functions) -> tuple[list[Call], str]:
    """The calls that the text begins with, and the rest. Without markup, only a known name makes JSON a call."""
    calls: list[Call] = []
    end = 0
    while (start := _skip_between(text, end)) < len(text):
        try:
            value, after = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError):
            return calls, "" if _is_cut_call(text[start:], functions) else text[end:]
        found = calls_in(value, functions)
        if not found or any(call.name not in functions for call in found):
            return calls, text[end:]
        calls += found
        end = after
    return calls, ""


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
        declared = (functions.get(name, {}).get("parameters") or {}).get("properties")
        if "function" in value and isinstance(declared, dict):
            arguments = {key: _as_declared(given, declared.get(key)) for key, given in arguments.items()}
        json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return None
    own_id = value.get("id") if "function" in value else None
    return Call(own_id if isinstance(own_id, str) else f"call_{uuid.uuid4().hex[:24]}", name, arguments)


def _as_declared(given: Any, schema: Any) -> Any:
    """XML has only text. The parser casts by a plain `type`, and reads neither references nor Python's literals."""
    if not isinstance(given, str) or not isinstance(schema, dict) or not given.startswith(("{", "[")):
        return given
    options = [
        schema,
        *(each for key in ("anyOf", "oneOf") if isinstance(schema.get(key), list) for each in schema[key]),
    ]
    kinds = str([option.get("type", "$ref" in option and "object") for option in options if isinstance(option, dict)])
    if "string" not in kinds and ("object" in kinds or "array" in kinds):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return json.loads(json.dumps(parse(given)))
    return given
