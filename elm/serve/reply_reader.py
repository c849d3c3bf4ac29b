"""A reply's text, in any pieces, into its reasoning, its content and its tool calls."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from elm.infer.reply_syntax import CALLS, CONTENT, REASONING, Opening, ReplySyntax
from elm.serve.reply_parser import Event, ReplyParser
from elm.serve.tool_calls import Call, bare_openings, calls_in, read_bare_calls

# A reply may well end with `<` or `[`, and not with more of a marker than this.
_TEXT_LIKE = 3


class Text(NamedTuple):
    field: str
    """`REASONING` or `CONTENT`."""
    text: str


Part = Text | Call


class ReplyReader:
    """White space beside markup belongs to the markup. A reply with none comes out as it went in."""

    def __init__(self, syntax: ReplySyntax, opening: Opening, tools: list[Any], *, forced: bool = False) -> None:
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
