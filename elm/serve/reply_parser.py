"""transformers' response parser, for replies of any length that may be wrong or cut short."""

import re
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from elm.infer.reply_syntax import CALLS, CONTENT, REASONING, Opening

Event = dict[str, Any]
# Patterns look back no further.
_LOOKBEHIND = 64
_MAX_QUOTED_CLOSERS = 64
_QUOTES = re.compile(r'\\.|(")', re.DOTALL)
# These fail on a part of a call, where XML would give some of its arguments.
_SELF_DELIMITING = ("json", "python-call-list")


class ReplyParser(ResponseParser):
    """The base class copies the whole reply for each piece, and raises on a call that it cannot read."""

    def __init__(self, template: Any, opening: Opening, tools: list[Any]) -> None:
        super().__init__(template, prefix="", tools=tools)
        self._opener, self._call, self._call_end, self._quoted_closers = "", list[str](), 0, 0
        self._has_ended, self._text_like = False, 0
        if opening.is_reasoning:
            self._current, self._opened = REASONING, True
        if opening.is_reasoning or opening.has_content:  # What must open a reply can no longer match.
            self._buffer, self._pos = ".", 1

    def feed(self, text: Any) -> list[Event]:
        events = super().feed(text)
        if (read := self._pos - _LOOKBEHIND) > 0:
            self._buffer, self._pos, self._call_end = self._buffer[read:], _LOOKBEHIND, self._call_end - read
        return events

    def finish(self, text_like: int) -> list[Event]:
        """The start of a marker at the very end passes for text, if it has at most `text_like` characters."""
        events: list[Event] = []
        self._has_ended, self._text_like = True, text_like
        self._process(events, eos=True)
        return events

    def _accumulate(self, events: list[Event], text: str) -> None:
        if self._in_call:
            self._call.append(text)
            self._call_end = self._pos + len(text)
            return
        is_cut_marker = (
            self._has_ended and self._pos + len(text) == len(self._buffer) and len(text.strip()) > self._text_like
        )
        if not is_cut_marker:
            events.append({"field": self._current, "text": text})
            self._opened = True

    def _open_explicit(self, events: list[Event], field: Any, m: Any) -> None:
        super()._open_explicit([], field, m)
        self._opener, self._call, self._call_end, self._quoted_closers = m.group(), [], m.end(), 0

    def _close_current(self, events: list[Event]) -> None:
        if not self._in_call:
            if self._current == REASONING or self._pos < len(self._buffer) or not self._has_ended:
                events.append({"field": self._current, "closed": True})
            self._reset_to_implicit()
            return
        field, body = self._spec.fields[str(self._current)], "".join(self._call)
        closer = self._buffer[self._call_end : self._pos]
        if not closer and (field.content not in _SELF_DELIMITING or not body.strip()):
            self._reset_to_implicit()
            return
        self._body = f"[{','.join(body.strip().splitlines())}]" if field.content_args.get("one_on_each_line") else body
        try:
            super()._close_current(events)
        except (ValueError, KeyError, RecursionError):
            if closer and self._quoted_closers < _MAX_QUOTED_CLOSERS and _QUOTES.findall(body).count('"') % 2:
                self._call, self._call_end = [body, closer], self._pos
                self._quoted_closers += 1
                return
            if closer:  # It is whole, and no call, so the client should see it.
                events.append({"field": CONTENT, "text": self._opener + body + closer})
            self._reset_to_implicit()
        else:
            events[-1]["written"] = self._opener + body + closer
        self._output.clear()

    @property
    def _in_call(self) -> bool:
        return str(self._current).startswith(CALLS)
