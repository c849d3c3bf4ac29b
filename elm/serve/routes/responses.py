"""POST /v1/responses"""

import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request
from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt
from starlette.responses import Response

from elm.errors import ElmError
from elm.infer.requests.reply_syntax import CONTENT, REASONING
from elm.serve.conversation import Conversation, Effort, Message, add_turn
from elm.serve.errors import ApiError, describe
from elm.serve.events import Event, EventWriter, respond_with_events
from elm.serve.limits import answering_model, chosen_adapter, in_bulk, read_body
from elm.serve.protocol import Fields, MetadataFields, NamedSchema, SamplingFields, as_text_part
from elm.serve.reply_reader import Text
from elm.serve.tool_calls import Call

NOT_STORED = "elm stores no responses. Send the whole conversation as input"
_TEXT_TYPES = {CONTENT: "output_text", REASONING: "reasoning_text"}
_ECHOED = {"instructions", "max_output_tokens", "temperature", "top_p", "parallel_tool_calls", "truncation"}
router = APIRouter()


def _not_stored(value: Any) -> Any:
    if value:
        raise ValueError(NOT_STORED)
    return value


def _typed(item: Any) -> Any:
    """A message need not say that it is one."""
    if isinstance(item, dict) and item.get("type", "message" if "role" in item else None) in (None, "item_reference"):
        raise ValueError(f"this refers to a stored item, but {NOT_STORED}")
    return {"type": "message", **item} if isinstance(item, dict) else item


Stored = Annotated[Any, AfterValidator(_not_stored)]


class TextPart(Fields):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str
    # What clients send back of an output, and add to it.
    annotations: Any = None
    logprobs: Any = None
    parsed: Any = None


class ImagePart(Fields):
    type: Literal["input_image"]
    image_url: str
    detail: str | None = None
    file_id: Stored = None


Content = Annotated[
    list[Annotated[TextPart | ImagePart, Field(discriminator="type")]], BeforeValidator(as_text_part("input_text"))
]


class Item(Fields):
    id: str | None = None
    status: str | None = None


class MessageItem(Item):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: Content
    phase: str | None = None


class ReasoningItem(Item):
    type: Literal["reasoning"]
    content: list[TextPart] = []
    summary: list[TextPart] = []
    encrypted_content: None = None


class CallItem(Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str
    parsed_arguments: Any = None


class ResultItem(Item):
    type: Literal["function_call_output"]
    call_id: str
    output: Content
    name: str | None = None


InputItem = Annotated[
    MessageItem | ReasoningItem | CallItem | ResultItem, Field(discriminator="type"), BeforeValidator(_typed)
]


class FunctionTool(Fields):
    type: Literal["function"]
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class TextFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]


class TextConfig(Fields):
    format: TextFormat = TextFormat(type="text")
    verbosity: Literal["medium"] = "medium"


class ReasoningConfig(Fields):
    effort: Effort | None = None
    summary: Literal["auto"] | None = None
    """The reasoning is returned whole."""


class ResponseStreamOptions(Fields):
    include_obfuscation: Literal[False] = False


class ResponsesBody(MetadataFields, SamplingFields):
    model: str | None = None
    input: Annotated[
        list[InputItem],
        BeforeValidator(lambda given: [{"role": "user", "content": given}] if isinstance(given, str) else given),
    ] = Field(min_length=1, max_length=10_000)
    instructions: str | None = None
    max_output_tokens: PositiveInt | None = None
    tools: list[FunctionTool] = Field([], max_length=128)
    tool_choice: Literal["none", "auto", "required"] | FunctionTool = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    stream: bool = False
    stream_options: ResponseStreamOptions = ResponseStreamOptions()
    truncation: Literal["disabled"] = "disabled"
    # Clients ask for it to send reasoning back, for which the plain text serves.
    include: list[Literal["reasoning.encrypted_content"]] = []
    store: Stored = False
    background: Stored = False
    previous_response_id: Stored = None
    conversation: Stored = None
    prompt: Stored = None

    def translated(self) -> Conversation:
        form, choice = self.text.format, self.tool_choice
        schema = {"text": None, "json_object": {"type": "object"}, "json_schema": form.definition}[form.type]
        functions = [tool.model_dump(exclude={"type"}, exclude_none=True) for tool in self.tools]
        return Conversation(
            self._turns(),
            self.sampling() | {"max_tokens": self.max_output_tokens, "json_schema": schema},
            tools=[{"type": "function", "function": function} for function in functions],
            tool_choice="required" if isinstance(choice, FunctionTool) else choice,
            only_tool=choice.name if isinstance(choice, FunctionTool) else None,
            parallel_tool_calls=self.parallel_tool_calls,
            variables=self.chat_template_kwargs,
            effort=self.reasoning.effort,
        )

    def _turns(self) -> list[Message]:
        turns: list[Message] = []
        if self.instructions:
            add_turn(turns, "system", [{"type": "text", "text": self.instructions}])
        for item in self.input:
            if isinstance(item, MessageItem):
                add_turn(turns, item.role.replace("developer", "system"), _parts(item.content))
            elif isinstance(item, ReasoningItem):
                add_turn(
                    turns, "assistant", reasoning_content="".join(part.text for part in item.content or item.summary)
                )
            elif isinstance(item, CallItem):
                call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
                add_turn(turns, "assistant", tool_calls=[call])
            else:
                add_turn(turns, "tool", _parts(item.output), tool_call_id=item.call_id)
        return turns


def _parts(content: list[TextPart | ImagePart]) -> list[dict[str, Any]]:
    return [
        {"type": "text", "text": part.text}
        if isinstance(part, TextPart)
        else {"type": "image_url", "image_url": {"url": part.image_url, "detail": part.detail}}
        for part in content
    ]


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


@router.post("/v1/responses")
async def create_response(http: Request) -> Response:
    body = await read_body(http, ResponsesBody)
    tokenizer = http.app.state.service.engine.tokenizer

    def count_tokens(text: str) -> int:
        return len(tokenizer.encode(text, add_special_tokens=False, verbose=False))

    writer = ResponseWriter(body, answering_model(http, body.model), count_tokens)
    conversation = replace(await in_bulk(body.translated), adapter=chosen_adapter(http, body.model))
    return await respond_with_events(http, conversation, writer, streams=body.stream)


@router.api_route("/v1/responses/{rest:path}", methods=["GET", "POST", "DELETE"])
async def stored_response() -> None:
    raise ApiError(404, f"{NOT_STORED} to POST /v1/responses.")
