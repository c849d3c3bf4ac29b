"""POST /v1/messages and /v1/messages/count_tokens"""

import uuid
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt
from starlette.responses import Response

from elm.errors import ElmError, RequestError
from elm.infer.requests.reply_syntax import CONTENT, REASONING
from elm.serve.conversation import Conversation, Effort, Message, add_turn
from elm.serve.errors import describe_for_anthropic
from elm.serve.events import Event, EventWriter, respond_with_events
from elm.serve.limits import answering_model, chosen_adapter, in_bulk, read_body
from elm.serve.protocol import Fields, SamplingFields, as_text_part
from elm.serve.reply_reader import Text
from elm.serve.tool_calls import Call

_AsText = BeforeValidator(as_text_part("text"))
_BLOCK_TYPES = {CONTENT: "text", REASONING: "thinking"}
router = APIRouter()


class Cacheable(Fields):
    cache_control: dict[str, Any] | None = None
    """This is ignored, since every prefix is cached anyway."""


class TextBlock(Cacheable):
    type: Literal["text"]
    text: str
    citations: list[Any] = Field([], max_length=0)
    parsed_output: Any = None


class ImageSource(Fields):
    type: Literal["base64"]
    media_type: Literal["image/jpeg", "image/png", "image/gif", "image/webp"]
    data: str


class ImageBlock(Cacheable):
    type: Literal["image"]
    source: ImageSource


class ThinkingBlock(Fields):
    type: Literal["thinking"]
    thinking: str
    signature: str = ""


class CallBlock(Cacheable):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ResultBlock(Cacheable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[Annotated[TextBlock | ImageBlock, Field(discriminator="type")]], _AsText] = []
    is_error: bool = False


Block = Annotated[TextBlock | ImageBlock | ThinkingBlock | CallBlock | ResultBlock, Field(discriminator="type")]


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Block], _AsText]


class MessagesTool(Cacheable):
    type: Literal["custom"] = "custom"
    name: str = Field(min_length=1)
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: NonNegativeInt | None = None
    display: Literal["summarized"] = "summarized"
    """The reasoning is always returned whole."""


class OutputFormat(Fields):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(Fields):
    effort: Effort | None = None
    format: OutputFormat | None = None


class PromptBody(Cacheable):
    """The fields that `count_tokens` takes."""

    model: str | None = None
    messages: list[Turn] = Field(min_length=1, max_length=10_000)
    system: Annotated[list[TextBlock], _AsText] = []
    tools: list[MessagesTool] = Field([], max_length=128)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: dict[str, Any] = {}

    def translated(self, **sampling: Any) -> Conversation:
        choice, form, turns = self.tool_choice, self.output_config.format, self._turns()
        if (choice.type == "tool") != (choice.name is not None):
            raise RequestError("tool_choice: name goes with the type tool.", "tool_choice")
        sampling |= {"json_schema": form and form.definition, "thinking_token_budget": self.thinking.budget_tokens}
        return Conversation(
            turns,
            sampling,
            tools=[{"type": "function", "function": _function(tool)} for tool in self.tools],
            tool_choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
            only_tool=choice.name,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            variables=self.chat_template_kwargs,
            thinking=self.thinking.type != "disabled",
            effort=self.output_config.effort,
            # A last turn of the assistant's is the start of its reply.
            ending="continue" if turns and turns[-1]["role"] == "assistant" else "prompt",
        )

    def _turns(self) -> list[Message]:
        turns: list[Message] = []
        for block in self.system:
            add_turn(turns, "system", [_part(block)])
        for turn in self.messages:
            parts = []
            for item in turn.content:
                if isinstance(item, ResultBlock):
                    failure = [{"type": "text", "text": "Error: "}] if item.is_error else []
                    add_turn(turns, "tool", [*failure, *map(_part, item.content)], tool_call_id=item.tool_use_id)
                elif isinstance(item, CallBlock):
                    call = {"id": item.id, "function": {"name": item.name, "arguments": item.input}}
                    add_turn(turns, turn.role, tool_calls=[call])
                elif isinstance(item, ThinkingBlock):
                    add_turn(turns, turn.role, reasoning_content=item.thinking)
                else:
                    parts.append(_part(item))
            if parts or not turn.content:
                add_turn(turns, turn.role, parts)
        return turns


class MessagesBody(PromptBody, SamplingFields):
    max_tokens: PositiveInt
    stop_sequences: list[str] = []
    stream: bool = False
    # Anthropic's fields for billing and monitoring. They do not change the answer.
    metadata: dict[str, Any] | None = None
    service_tier: Literal["auto", "standard_only"] = "auto"

    def conversation(self) -> Conversation:
        return self.translated(**self.sampling(), max_tokens=self.max_tokens, stop=self.stop_sequences)


def _function(tool: MessagesTool) -> dict[str, Any]:
    return tool.model_dump(include={"name", "description"}, exclude_none=True) | {"parameters": tool.input_schema}


def _part(block: TextBlock | ImageBlock) -> dict[str, Any]:
    if isinstance(block, TextBlock):
        return {"type": "text", "text": block.text}
    return {"type": "image_url", "image_url": {"url": f"data:{block.source.media_type};base64,{block.source.data}"}}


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


@router.post("/v1/messages")
async def create_message(http: Request) -> Response:
    body = await read_body(http, MessagesBody)
    writer = MessageWriter(answering_model(http, body.model))
    conversation = replace(await in_bulk(body.conversation), adapter=chosen_adapter(http, body.model))
    return await respond_with_events(http, conversation, writer, streams=body.stream)


@router.post("/v1/messages/count_tokens")
async def count_tokens(http: Request) -> dict[str, int]:
    body, service = await read_body(http, PromptBody), http.app.state.service
    ids = await service.run_on_thread(lambda: body.translated().token_ids(service.engine.preprocessor))
    return {"input_tokens": len(ids)}
