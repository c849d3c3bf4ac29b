"""A reply as a message's content blocks, and as the events that build them."""

import uuid
from collections.abc import Iterator
from typing import Any

from elm.errors import ElmError
from elm.infer.reply_syntax import CONTENT, REASONING
from elm.serve.errors import describe_for_anthropic
from elm.serve.events import Event, EventWriter
from elm.serve.reply_reader import Text
from elm.serve.tool_calls import Call

_BLOCK_TYPES = {CONTENT: "text", REASONING: "thinking"}


class MessageWriter(EventWriter):
    def __init__(self, model: str) -> None:
        super().__init__()
        self._blocks: list[dict[str, Any]] = []
        self._message: dict[str, Any] = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": self._blocks,
            "stop_reason": None,
            "stop_sequence": None,
        }

    def begin(self) -> Iterator[Event]:
        yield {"type": "message_start", "message": self._message | {"usage": self._usage() | {"output_tokens": 0}}}

    def open_text(self, field: str) -> Iterator[Event]:
        yield self._event("start", content_block=_block(Text(field, "")))

    def add_text(self, part: Text) -> Iterator[Event]:
        kind = _BLOCK_TYPES[part.field]
        yield self._event("delta", delta={"type": f"{kind}_delta", kind: part.text})

    def close_text(self, whole: Text, *, is_cut: bool) -> Iterator[Event]:
        yield self._event("stop")
        self._blocks.append(_block(whole))

    def call(self, call: Call) -> Iterator[Event]:
        block = {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}
        yield self._event("start", content_block=block)
        yield self._event("delta", delta={"type": "input_json_delta", "partial_json": call.arguments_json})
        yield self._event("stop")
        self._blocks.append(block | {"input": call.arguments})

    def end(self, *, is_cut: bool) -> Iterator[Event]:
        request = self.job.requests[0]
        stop, reason = request.sequences[0].text.stopped, "end_turn"
        if is_cut:
            reason = "max_tokens"
        elif any(block["type"] == "tool_use" for block in self._blocks):
            reason = "tool_use"
        elif stop in request.params.stop:
            reason = "stop_sequence"
        ending = {"stop_reason": reason, "stop_sequence": stop if reason == "stop_sequence" else None}
        self._message |= ending | {"usage": self._usage()}
        yield {"type": "message_delta", "delta": ending, "usage": self._usage()}
        yield {"type": "message_stop"}

    def fail(self, error: ElmError) -> Iterator[Event]:
        yield describe_for_anthropic(error)[1]

    def result(self) -> dict[str, Any]:
        return self._message

    def _usage(self) -> dict[str, int]:
        """Anthropic's input tokens leave out those that were cached."""
        usage = self.job.usage()
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return {
            "input_tokens": usage["prompt_tokens"] - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage["completion_tokens"],
        }

    def _event(self, stage: str, **fields: Any) -> Event:
        return {"type": f"content_block_{stage}", "index": len(self._blocks), **fields}


def _block(text: Text) -> dict[str, Any]:
    kind = _BLOCK_TYPES[text.field]
    return {"type": kind, kind: text.text} | ({"signature": ""} if text.field == REASONING else {})
