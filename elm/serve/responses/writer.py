"""A reply as a response's items, and as the events that build them."""

import time
import uuid
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

from elm.errors import ElmError
from elm.infer.reply_syntax import CONTENT, REASONING
from elm.serve.errors import describe
from elm.serve.events import Event, EventWriter
from elm.serve.reply_reader import Text
from elm.serve.responses.request import ResponsesBody
from elm.serve.tool_calls import Call

_TEXT_TYPES = {CONTENT: "output_text", REASONING: "reasoning_text"}
_ECHOED = {"instructions", "max_output_tokens", "temperature", "top_p", "parallel_tool_calls", "truncation"}


class ResponseWriter(EventWriter):
    def __init__(self, body: ResponsesBody, model: str, count_tokens: Callable[[str], int]) -> None:
        super().__init__()
        self._numbers, self._count_tokens = count(), count_tokens
        self._items: list[dict[str, Any]] = []
        self._reasoning_tokens = 0
        self._response: dict[str, Any] = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": self._items,
            "metadata": body.metadata or {},
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "usage", "previous_response_id")),
            **body.model_dump(include=_ECHOED | {"tools", "reasoning"}),
            **body.model_dump(include={"tool_choice"}, exclude_none=True),
            "text": {"format": body.text.format.model_dump(by_alias=True, exclude_unset=True)},
        }

    def begin(self) -> Iterator[Event]:
        yield self._event("created", response=self._response)
        yield self._event("in_progress", response=self._response)

    def open_text(self, field: str) -> Iterator[Event]:
        if field == CONTENT:
            yield self._add_item({"id": _new_id("msg"), "type": "message", "role": "assistant", "content": []})
        else:
            yield self._add_item({"id": _new_id("rs"), "type": "reasoning", "summary": [], "content": []})
        yield self._of_item("content_part.added", content_index=0, part=_part(Text(field, "")))

    def add_text(self, part: Text) -> Iterator[Event]:
        yield self._of_text(part, "delta", delta=part.text)

    def close_text(self, whole: Text, *, is_cut: bool) -> Iterator[Event]:
        if whole.field == REASONING:
            self._reasoning_tokens += self._count_tokens(whole.text)
        yield self._of_text(whole, "done", text=whole.text)
        yield self._of_item("content_part.done", content_index=0, part=_part(whole))
        yield self._finish_item(content=[_part(whole)], status="incomplete" if is_cut else "completed")

    def call(self, call: Call) -> Iterator[Event]:
        arguments = call.arguments_json
        yield self._add_item(
            {"id": _new_id("fc"), "type": "function_call", "call_id": call.id, "name": call.name, "arguments": ""}
        )
        yield self._of_item("function_call_arguments.delta", delta=arguments)
        yield self._of_item("function_call_arguments.done", name=call.name, arguments=arguments)
        yield self._finish_item(arguments=arguments, status="completed")

    def end(self, *, is_cut: bool) -> Iterator[Event]:
        usage, status = self.job.usage(), "incomplete" if is_cut else "completed"
        self._response |= {"status": status, "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None}
        self._response["usage"] = {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": min(self._reasoning_tokens, usage["completion_tokens"])},
            "total_tokens": usage["total_tokens"],
        }
        yield self._event(status, response=self._response)

    def fail(self, error: ElmError) -> Iterator[Event]:
        yield from self.begun()
        code = "server_error" if describe(error)[0] >= 500 else "invalid_prompt"
        self._response |= {"status": "failed", "error": {"code": code, "message": str(error)}}
        yield self._event("failed", response=self._response)

    def result(self) -> dict[str, Any]:
        return self._response

    def _add_item(self, item: dict[str, Any]) -> Event:
        self._items.append(item | {"status": "in_progress"})
        return self._event("output_item.added", output_index=len(self._items) - 1, item=self._items[-1])

    def _finish_item(self, **fields: Any) -> Event:
        self._items[-1] |= fields
        return self._event("output_item.done", output_index=len(self._items) - 1, item=self._items[-1])

    def _of_text(self, part: Text, stage: str, **fields: Any) -> Event:
        fields |= {"logprobs": []} if part.field == CONTENT else {}
        return self._of_item(f"{_TEXT_TYPES[part.field]}.{stage}", content_index=0, **fields)

    def _of_item(self, kind: str, **fields: Any) -> Event:
        return self._event(kind, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _event(self, kind: str, **fields: Any) -> Event:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _part(text: Text) -> dict[str, Any]:
    return {"type": _TEXT_TYPES[text.field], "text": text.text} | ({"annotations": []} if text.field == CONTENT else {})


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"
