"""transformers' response parser, for replies of any length that may be wrong or cut short."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.content_parsers import parse_content, process_field

from elm.infer.reply_syntax import CALLS, CONTENT, REASONING, Opening
from elm.serve.argument_types import argument_types
from elm.serve.call_text import value_end, with_escaped_line_breaks
from elm.serve.tool_calls import Functions

Event = dict[str, Any]
# Patterns look back no further.
_LOOKBEHIND = 64
_MAX_QUOTED_CLOSERS = 64
_QUOTES = re.compile(r'\\.|(")', re.DOTALL)
_CALL_ENDINGS = (">", "}", "]", ")", "`")
_NOTHING = re.compile("")
# These fail on a part of a call, where XML would give some of its arguments.
_SELF_DELIMITING = ("json", "python-call-list")


class ReplyParser(ResponseParser):
    """The base class copies the whole reply for each piece, and raises on a call that it cannot read."""

    def __init__(self, template: Any, opening: Opening, functions: Functions) -> None:
        super().__init__(template, prefix="", tools=[_with_plain_types(function) for function in functions.values()])
        self._opener, self._call, self._call_end, self._quoted_closers = "", list[str](), 0, 0
        self._has_ended, self._is_cut, self._text_like = False, False, 0
        self._call_openers = [("open", field) for name, field in self._spec.fields.items() if name.startswith(CALLS)]
        if opening.is_reasoning:
            self._current, self._opened = REASONING, True
        if opening.is_reasoning or opening.has_content:  # What must open a reply can no longer match.
            self._buffer, self._pos = ".", 1

    def feed(self, text: Any) -> list[Event]:
        events = super().feed(text)
        if (read := self._pos - _LOOKBEHIND) > 0:
            self._buffer, self._pos, self._call_end = self._buffer[read:], _LOOKBEHIND, self._call_end - read
        return events

    def finish(self, *, is_cut: bool, text_like: int) -> list[Event]:
        """A reply that `is_cut` loses an unfinished call, and the start of a marker above `text_like` characters."""
        events: list[Event] = []
        if is_cut:
            self._call_openers = []
            self._process(events, eos=False)
        self._has_ended, self._is_cut, self._text_like = True, is_cut, text_like
        self._process(events, eos=True)
        while self._pos < len(self._buffer):  # Text that followed an unclosed call.
            self._process(events, eos=True)
        return events

    def _scan(self, watch: Any, eos: bool) -> Any:
        """A call in the reasoning is held back. If the reply ends with it, it was no draft."""
        found, held = super()._scan(watch, eos)
        if found is not None or self._current != REASONING:
            return found, held
        call, pending = super()._scan(self._call_openers, eos)
        start = pending if call is None else call[2].start()
        if eos and call is not None and self._buffer.rstrip().endswith(_CALL_ENDINGS):
            return ("close", self._spec.fields[REASONING], _NOTHING.match(self._buffer, start)), held
        return None, held if eos else min(held, start)

    def _accumulate(self, events: list[Event], text: str) -> None:
        if self._in_call:
            self._call.append(text)
            self._call_end = self._pos + len(text)
            return
        is_cut_marker = (
            self._is_cut and self._pos + len(text) == len(self._buffer) and len(text.strip()) > self._text_like
        )
        if not is_cut_marker:
            events.append({"field": self._current, "text": text})
            self._opened = True

    def _open_explicit(self, events: list[Event], field: Any, m: Any) -> None:
        super()._open_explicit([], field, m)
        self._opener, self._call, self._call_end, self._quoted_closers = m.group(), [], m.end(), 0

    def _close_current(self, events: list[Event]) -> None:
        if self._in_call:
            return self._close_call(events)
        if self._current == REASONING or self._pos < len(self._buffer) or not self._has_ended:
            events.append({"field": self._current, "closed": True})
        self._reset_to_implicit()

    def _close_call(self, events: list[Event]) -> None:
        field, body = self._spec.fields[str(self._current)], "".join(self._call)
        closer = self._buffer[self._call_end : self._pos]
        value = self._value(field, body) if closer or (field.content in _SELF_DELIMITING and body.strip()) else None
        if value is None and not closer and field.content in _SELF_DELIMITING and (end := value_end(body)):
            # Where a format has no closer, the call ends with its value, and what follows is read again.
            value, rest, body = self._value(field, body[:end]), body[end:], body[:end]
            self._buffer = self._buffer[: self._pos] + rest + self._buffer[self._pos :]
        is_whole = bool(closer) or self._pos < len(self._buffer) or not self._is_cut
        written = self._opener + body + closer
        if value is not None:
            events.append({"field": self._current, "value": value, "written": written})
        elif closer and self._quoted_closers < _MAX_QUOTED_CLOSERS and _QUOTES.findall(body).count('"') % 2:
            self._call, self._call_end = [body, closer], self._pos
            self._quoted_closers += 1
            return
        elif is_whole:  # It is no call, so the client should see it.
            events.append({"field": CONTENT, "text": written})
        self._reset_to_implicit()

    def _value(self, field: Any, body: str) -> Any:
        """None if the body cannot be read."""
        with suppress(ValueError, KeyError, RecursionError):
            return self._parse(field, body)

    def _parse(self, field: Any, body: str) -> Any:
        arguments = field.content_args
        if field.content == "xml-inline" and body.strip() and not parse_content(body, field.content, arguments):
            # It has no tags. Llama 3.1 writes JSON there.
            field, arguments = replace(field, content="json", content_args={}), {}
        if arguments.get("one_on_each_line"):
            body = with_escaped_line_breaks(f"[{body.strip()}]").replace("\n", ",")
        elif field.content in _SELF_DELIMITING and "string_delims" not in arguments:
            body = with_escaped_line_breaks(body)
        value = process_field(body, field, self._captures)
        if "value_parser_by" in arguments:  # The model has said how to read each value.
            return value
        return self._coerce_tool_calls(value, typed=field.content in _SELF_DELIMITING)

    @property
    def _in_call(self) -> bool:
        return str(self._current).startswith(CALLS)


def _with_plain_types(function: Any) -> dict[str, Any]:
    """The base class casts an argument only by a `type` in its own schema."""
    properties = {name: {"type": types} for name, types in argument_types(function).items()}
    return {"name": function["name"], "parameters": {"properties": properties}}
