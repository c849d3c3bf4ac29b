"""Split a streamed reply into its reasoning, its content and its tool calls."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.content_parsers import parse_content, process_field

from elm.infer.requests.reply_syntax import CALLS, CONTENT, REASONING, Opening, ReplySyntax
from elm.serve.tool_calls import (
    Call,
    Functions,
    argument_types,
    bare_openings,
    calls_in,
    read_bare_calls,
    value_end,
    with_escaped_line_breaks,
)

Event = dict[str, Any]
# Patterns look back no further.
_LOOKBEHIND = 64
_MAX_QUOTED_CLOSERS = 64
_QUOTES = re.compile(r'\\.|(")', re.DOTALL)
_CALL_ENDINGS = (">", "}", "]", ")", "`")
_NOTHING = re.compile("")
# These fail on a part of a call, where XML would give some of its arguments.
_SELF_DELIMITING = ("json", "python-call-list")
# A reply may well end with `<` or `[`, but not with more characters of a marker than this.
_TEXT_LIKE = 3


class ReplyParser(ResponseParser):
    """transformers' parser, changed so that it neither copies the reply for each piece nor raises on a bad call."""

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
        elif is_whole:  # This is not a call, so the client should see it.
            events.append({"field": CONTENT, "text": written})
        self._reset_to_implicit()

    def _value(self, field: Any, body: str) -> Any:
        """Parse a call's body, or return None if it cannot be read."""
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


def _with_plain_types(function: Mapping[str, Any]) -> dict[str, Any]:
    """The base class casts an argument only by a `type` in its own schema."""
    properties = {name: {"type": types} for name, types in argument_types(function).items()}
    return {"name": function["name"], "parameters": {"properties": properties}}


class Text(NamedTuple):
    field: str
    """`REASONING` or `CONTENT`."""
    text: str


Part = Text | Call


class ReplyReader:
    """Splits a reply into parts. White space beside markup is dropped, and a reply without markup is unchanged."""

    def __init__(
        self, syntax: ReplySyntax, opening: Opening, tools: list[dict[str, Any]], *, forced: bool = False
    ) -> None:
        """`tools` are those that may be called. A `forced` call is the reply's whole content, as JSON."""
        self._functions = {tool["function"]["name"]: tool["function"] for tool in tools}
        self._parser = ReplyParser(syntax.template(calls=bool(tools) and not forced), opening, self._functions)
        self._forced = forced
        self._begun = {CONTENT} if opening.has_content else set[str]()
        self._after_markup = opening.is_reasoning
        self._space: dict[str, list[str]] = {REASONING: [], CONTENT: []}
        self._bare: list[str] | None = [] if tools and not opening.has_content else None
        """Content that may be calls with no markup, which is how Llama 3 writes them."""
        self._is_bare = False
        self._has_called = False

    def feed(self, text: str) -> list[Part]:
        return list(self._parts(self._parser.feed(text)))

    def finish(self, *, is_cut: bool) -> list[Part]:
        """`is_cut` says that the finish reason is `length`. Only then is any of the text left out."""
        expects_markup = bool(self._functions or self._after_markup or self._begun - {CONTENT})
        parts = list(self._parts(self._parser.finish(is_cut=is_cut, text_like=0 if expects_markup else _TEXT_LIKE)))
        if not (is_cut and "".join(self._bare or ()).strip() in ("{", "[", "[{")):
            parts += self._release_bare(is_cut=is_cut)
        if not (self._has_called or (self._after_markup and CONTENT not in self._begun)) and self._space[CONTENT]:
            parts.append(Text(CONTENT, "".join(self._space[CONTENT])))
        return parts

    def _parts(self, events: list[Event]) -> Iterator[Part]:
        for event in events:
            field = event["field"].partition(".")[0]
            if field == CALLS:
                yield from self._release_bare(is_cut=False)
                calls = calls_in(event["value"], self._functions)
                yield from self._called(calls) if calls else self._text(CONTENT, event["written"])
            elif "closed" in event:
                self._after_markup = True
            elif field == CONTENT and self._bare is not None:
                yield from self._hold_if_bare(event["text"])
            else:
                yield from self._text(field, event["text"])

    def _hold_if_bare(self, text: str) -> Iterator[Part]:
        assert self._bare is not None
        self._bare.append(text)
        if self._is_bare or not text.strip():
            return
        start, openings = "".join("".join(self._bare).split()), bare_openings(self._functions)
        self._is_bare = start.startswith(openings)
        if not self._is_bare and not any(opening.startswith(start) for opening in openings):
            yield from self._release_bare(is_cut=False)

    def _release_bare(self, *, is_cut: bool) -> Iterator[Part]:
        text, self._bare = "".join(self._bare or ()), None
        if self._is_bare:
            calls, text = read_bare_calls(text, self._functions, is_cut=is_cut)
            yield from self._called(calls)
            self._is_bare = False
        if not (self._forced and is_cut):
            yield from self._text(CONTENT, text)

    def _called(self, calls: list[Call]) -> list[Call]:
        if calls:
            self._has_called = self._after_markup = True
            self._space[CONTENT].clear()
        return calls

    def _text(self, field: str, text: str) -> Iterator[Text]:
        """Trailing white space waits, where markup may follow."""
        space = self._space[field]
        body = text.rstrip() if self._functions or field == REASONING else text
        if field not in self._begun and (field == REASONING or self._after_markup):
            space.clear()
            text, body = text.lstrip(), body.lstrip()
        if body:
            yield Text(field, "".join(space) + body)
            self._begun.add(field)
            space.clear()
        if len(text) > len(body):
            space.append(text[len(body) :])
