"""Tool calls in a model's text: Hermes and Qwen put them in tags, Llama 3 writes bare JSON, and Mistral a list."""

import json
import re
import uuid
from collections.abc import Collection
from typing import Any

from elm.infer.text import partial_match
from elm.serve.closed_schema import closed

OPEN, CLOSE, PYTHON_TAG = "<tool_call>", "</tool_call>", "<|python_tag|>"
MISTRAL_TAG = "[TOOL_CALLS]"
# How a reply that consists of calls begins. Decoding may have removed the tag, as it is a special token.
_OPENINGS = ("{", "[{", PYTHON_TAG, MISTRAL_TAG)
_BETWEEN = re.compile(rf"(?:[\s;]|{OPEN}|{CLOSE}|{re.escape(PYTHON_TAG)}|{re.escape(MISTRAL_TAG)})*")

Call = dict[str, Any]


class ToolCallReader:
    """Passes text on until a call may have begun. If what it held is no call after all, that is text too."""

    def __init__(self, names: Collection[str]) -> None:
        self._names, self._held, self._has_spoken, self._in_call = names, "", False, False
        self.calls: list[Call] = []
        """Those that are complete so far."""

    def feed(self, piece: str) -> str:
        if not self._names:
            return piece
        self._held += piece
        text = self._release_text()
        if self._in_call and ("}" in piece or "]" in piece):
            self._read_calls()
        return text

    def finish(self) -> str:
        """The text that was held back, less the calls in it."""
        rest = self._read_calls()
        return rest.rstrip() if self.calls else self._held

    def _release_text(self) -> str:
        start = self._held.lstrip()
        if not self._has_spoken and start.startswith(_OPENINGS):
            self._in_call = True
        if self._in_call or (not self._has_spoken and any(opening.startswith(start) for opening in _OPENINGS)):
            return ""
        self._in_call = OPEN in self._held
        end = self._held.find(OPEN) if self._in_call else partial_match(self._held, OPEN)
        # White space before a call belongs to the call.
        text = self._held[:end].rstrip()
        self._held, self._has_spoken = self._held[len(text) :], self._has_spoken or bool(text)
        return text

    def _read_calls(self) -> str:
        """Add the new calls of the held text to `calls`, and return the prose around them."""
        text, calls, rest = self._held, [], ""
        while text:
            found, text = self._leading_calls(text)
            calls += found
            # Prose may stand between tagged calls.
            end = text.find(OPEN, 0 if found else 1)
            rest, text = (rest + text, "") if end < 0 else (rest + text[:end], text[end:])
        self.calls += calls[len(self.calls) :]
        return rest

    def _leading_calls(self, text: str) -> tuple[list[Call], str]:
        """JSON is read by its own rules, so a tag inside a string ends nothing."""
        calls: list[Call] = []
        end, tagged = 0, text.lstrip().startswith(OPEN)
        while True:
            try:
                value, after = json.JSONDecoder().raw_decode(text, _skip_between(text, end))
            except (ValueError, RecursionError):
                break
            found = [_as_call(item) for item in (value if isinstance(value, list) else [value])]
            if not found or not all(call and (tagged or call["function"]["name"] in self._names) for call in found):
                break
            calls, end = calls + found, after
        rest = text[end:]
        if calls and _skip_between(rest, 0) == len(rest):
            return calls, ""
        return calls, rest.lstrip().removeprefix(CLOSE) if calls else rest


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


def _as_call(value: Any) -> Call:
    """Empty if `value` is no call."""
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return {}
    arguments = value.get("arguments", value.get("parameters", {}))
    written = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    function = {"name": value["name"], "arguments": written}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
