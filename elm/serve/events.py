"""Write an answer as the named events of the Responses and Messages APIs, or as their final result."""

import json
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import Any

from fastapi import Request
from starlette.responses import Response

from elm.errors import ElmError
from elm.infer.requests.sequence import Completion
from elm.serve.conversation import Conversation
from elm.serve.errors import json_response
from elm.serve.limits import in_bulk
from elm.serve.protocol import SMALL_PIECE_TOKENS, event_stream
from elm.serve.reply_reader import Part, Text
from elm.serve.service import Job
from elm.serve.tool_calls import Call

Event = dict[str, Any]


class EventWriter(ABC):
    """Writes a reply as a series of blocks: runs of reasoning or of content, and tool calls.

    Events may share objects that change later, so each is serialised before the next is made.
    """

    job: Job

    def __init__(self) -> None:
        self._field: str | None = None
        self._text: list[str] = []
        self._has_begun = False

    def write(self, parts: list[Part], piece: Completion) -> Iterator[Event]:
        yield from self.begun()
        for part in parts:
            if not (isinstance(part, Text) and part.field == self._field):
                yield from self._close_text(is_cut=False)
            if not isinstance(part, Text):
                yield from self.call(part)
                continue
            if self._field is None:
                self._field = part.field
                yield from self.open_text(part.field)
            self._text.append(part.text)
            yield from self.add_text(part)
        if piece.finish_reason:
            is_cut = piece.finish_reason == "length"
            yield from self._close_text(is_cut=is_cut)
            yield from self.end(is_cut=is_cut)

    def begun(self) -> Iterator[Event]:
        """The first events wait for the first piece, by when it is known how much of the prompt was cached."""
        if not self._has_begun:
            self._has_begun = True
            yield from self.begin()

    def _close_text(self, *, is_cut: bool) -> Iterator[Event]:
        if self._field is not None:
            yield from self.close_text(Text(self._field, "".join(self._text)), is_cut=is_cut)
        self._field, self._text = None, []

    @abstractmethod
    def begin(self) -> Iterator[Event]: ...

    @abstractmethod
    def open_text(self, field: str) -> Iterator[Event]: ...

    @abstractmethod
    def add_text(self, part: Text) -> Iterator[Event]: ...

    @abstractmethod
    def close_text(self, whole: Text, *, is_cut: bool) -> Iterator[Event]: ...

    @abstractmethod
    def call(self, call: Call) -> Iterator[Event]: ...

    @abstractmethod
    def end(self, *, is_cut: bool) -> Iterator[Event]: ...

    @abstractmethod
    def fail(self, error: ElmError) -> Iterator[Event]: ...

    @abstractmethod
    def result(self) -> dict[str, Any]: ...


async def respond_with_events(
    http: Request, conversation: Conversation, writer: EventWriter, *, streams: bool
) -> Response:
    writer.job = job = await conversation.start(http, streams=streams)
    reply = conversation.reader(http.app.state.service.engine.preprocessor, job.requests[0])

    def write(piece: Completion) -> str:
        return "".join(map(_serialised, writer.write(reply.read(piece), piece)))

    async def written() -> AsyncIterator[str]:
        async for _, _, piece in job.pieces():
            is_long = len(job.requests[0].result.outputs[0].token_ids) > SMALL_PIECE_TOKENS
            if text := await in_bulk(partial(write, piece), large=is_long and piece.finish_reason is not None):
                yield text

    async def events() -> AsyncIterator[str]:
        try:
            async for text in written():
                yield text
        except ElmError as error:
            yield "".join(map(_serialised, writer.fail(error)))

    if streams:
        return event_stream(events())
    async for _ in written():
        pass
    return json_response(writer.result())


def _serialised(event: Event) -> str:
    return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"
