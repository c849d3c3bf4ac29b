"""Parse the tool calls that models write into one form, and build the JSON schema that forces a call."""

import ast
import json
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any, NamedTuple

from transformers.utils.chat_parsing.content_parsers import parse_content

_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_TOKENS = re.compile(rf"{_STRING}|[\[\]{{}}'\"]", re.DOTALL)
_OPENING = re.compile(r"\s*[\[{]")
_ESCAPES = str.maketrans({"\n": "\\n", "\r": "\\r", "\t": "\\t"})
Schema = dict[str, Any]
_COMBINING = {"allOf", "anyOf", "oneOf", "$ref"}
_ALLOWING = {"additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames"}
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_IMPLYING = {"properties": "object", "additionalProperties": "object", "items": "array", "prefixItems": "array"}
# Decoding removes the tag where it is a special token.
_PYTHON_TAG = "<|python_tag|>"
_BETWEEN = re.compile(rf"(?:[\s;]|{re.escape(_PYTHON_TAG)}|functools(?=\s*\[))*")
_PYTHON_START = re.compile(r"\[\s*(?P<name>[\w.-]+)\s*\(")
_CALL_START = re.compile(r'\[?\s*\{\s*(?:"type":\s*"function",\s*)?"name":\s*"(?P<name>[^"]*)(?P<end>"?)')
_NAME_KEYS, _ARGUMENT_KEYS = ("name", "tool_name"), ("arguments", "parameters", "args")
Functions = Mapping[str, Mapping[str, Any]]
"""The functions' declarations, by name."""


def value_end(text: str, start: int = 0) -> int | None:
    """Return where the list or object at `start` ends. None if there is none, or it is not closed."""
    if not _OPENING.match(text, start):
        return None
    depth = 0
    for token in _TOKENS.finditer(text, start):
        if token[0] in ("'", '"'):  # A string that is not closed.
            return None
        depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
        if depth <= 0:
            return token.end()
    return None


def with_escaped_line_breaks(text: str) -> str:
    """Escape line breaks inside strings. Neither JSON nor Python allows them there, but models write them."""
    end = value_end(text)
    return text if end is None else _TOKENS.sub(lambda token: token[0].translate(_ESCAPES), text[:end]) + text[end:]


def closed(parameters: Schema) -> Schema:
    """Forbid undeclared properties. A nested object that declares none stays a free mapping."""
    schema = deepcopy(parameters)
    if not schema.keys() & _COMBINING:
        schema.setdefault("properties", {})
    parts = list(_subschemas(schema))
    if any(map(_is_pieced_together, parts)):
        return schema  # Each piece would forbid the properties of the others.
    for part in parts:
        if isinstance(properties := part.get("properties"), dict) and not part.keys() & _ALLOWING:
            required = part.get("required") if isinstance(part.get("required"), list) else []
            properties |= {name: {} for name in required or [] if isinstance(name, str) and name not in properties}
            part["additionalProperties"] = False
    return schema


def _is_pieced_together(schema: Schema) -> bool:
    pieces = len(schema.keys() & {"properties", "anyOf", "oneOf", "$ref"})
    return pieces + (len(schema["allOf"]) if isinstance(schema.get("allOf"), list) else 0) > 1


def _subschemas(schema: Any) -> Iterator[Schema]:
    if isinstance(schema, list):
        for item in schema:
            yield from _subschemas(item)
    elif isinstance(schema, dict):
        yield schema
        for key in ("items", "prefixItems", "allOf", "anyOf", "oneOf", "additionalProperties"):
            yield from _subschemas(schema.get(key))
        for key in ("properties", "patternProperties", "$defs", "definitions"):
            if isinstance(named := schema.get(key), dict):
                yield from _subschemas(list(named.values()))


def argument_types(function: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return each argument's types, which its schema names directly, through a reference or by its values."""
    root = function.get("parameters") or {}
    return {
        name: list(dict.fromkeys(kind for part in _parts(schema, root) for kind in _declared_types(part)))
        for holder in _parts(root, root)
        if isinstance(holder.get("properties"), dict)
        for name, schema in holder["properties"].items()
    }


def _parts(schema: Any, root: Any) -> Iterator[dict[str, Any]]:
    """Yield the schema and everything that it refers to or combines, each once."""
    found, seen = [schema], set()
    for part in found:
        if not isinstance(part, dict) or id(part) in seen:
            continue
        seen.add(id(part))
        yield part
        if isinstance(part.get("$ref"), str):
            found.append(_referred(part["$ref"], root))
        for key in ("allOf", "anyOf", "oneOf"):
            found += part[key] if isinstance(part.get(key), list) else []


def _referred(pointer: str, root: Any) -> Any:
    """Resolve a `$ref`. A target that cannot be found is most likely an object."""
    target = root if pointer.startswith("#") else None
    for name in pointer.split("/")[1:]:
        target = target.get(name.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return {"type": "object"} if target is None else target


def _declared_types(schema: dict[str, Any]) -> list[str]:
    declared = schema.get("type")
    kinds = [kind for kind in (declared if isinstance(declared, list) else [declared]) if isinstance(kind, str)]
    if not kinds:
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        kinds = [_TYPES.get(type(value), "null") for value in (values if isinstance(values, list) else ())]
        kinds += [kind for key, kind in _IMPLYING.items() if key in schema]
    return kinds + (["null"] if schema.get("nullable") else [])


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
    """Return the calls in a parsed call or list of calls. Empty if any item is not a call."""
    calls = [_as_call(item, functions) for item in (value if isinstance(value, list) else [value])]
    return [call for call in calls if call] if all(calls) else []


def bare_openings(functions: Functions) -> tuple[str, ...]:
    """Return how calls without markup begin, white space aside: as Llama 3's JSON, Phi-4's, or a Python list."""
    return "{", "[{", _PYTHON_TAG, "functools[", *(f"[{name}(" for name in functions)


def read_bare_calls(text: str, functions: Functions, *, is_cut: bool) -> tuple[list[Call], str]:
    """Return the calls at the start of the text, and the rest. Without markup, only a known name makes a call."""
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
    """Return the JSON schema of one call to any of the functions."""
    options = []
    for number, function in enumerate(functions):
        # An `$id` keeps the references of each function's schema pointing into that schema.
        arguments = {"type": "object", **closed(function.get("parameters") or {})}
        fields = {"name": {"const": function["name"]}, "arguments": {**arguments, "$id": f"urn:tool:{number}"}}
        options.append(
            {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
        )
    return {"anyOf": options}


def _skip_between(text: str, start: int) -> int:
    match = _BETWEEN.match(text, start)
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
    given_id = value.get("id") if "function" in value else None
    return Call(given_id if isinstance(given_id, str) else f"call_{uuid.uuid4().hex[:24]}", name, arguments)


def _as_declared(given: Any, types: list[str]) -> Any:
    """The parser has cast XML's text to the declared types, but it does not read Python's literals."""
    is_literal = isinstance(given, str) and given.startswith(("{", "["))
    if is_literal and "string" not in types and ("object" in types or "array" in types):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return json.loads(json.dumps(parse(given)))
    return given
