"""POST /v1/chat/completions"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

from fastapi import APIRouter, Request
from pydantic import Field, PositiveInt
from starlette.responses import Response

from elm.config.schema.sampling import TopCount
from elm.errors import RequestError
from elm.infer.requests.preprocessor import Preprocessor
from elm.infer.requests.reply_syntax import CONTENT, REASONING
from elm.infer.requests.sequence import Completion, Logprob
from elm.infer.requests.sequence import Request as EngineRequest
from elm.infer.sampling.grammar import Grammars
from elm.serve.conversation import Conversation, Effort, Reply
from elm.serve.limits import answering_model, chosen_adapter, read_body
from elm.serve.protocol import Choice, Fields, GenerationBody, Writer, finite, respond, token_bytes
from elm.serve.reply_reader import Text
from elm.serve.tool_calls import Call

router = APIRouter()


class Function(Fields):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ChatTool(Fields):
    type: Literal["function"]
    function: Function


class ChatBody(GenerationBody):
    messages: list[dict[str, Any]] = Field(min_length=1, max_length=10_000)
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: list[ChatTool] = Field([], max_length=128)
    tool_choice: Literal["none", "auto", "required"] | ChatTool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    # Clients send these with the values that ask for what elm does anyway.
    modalities: list[Literal["text"]] | None = None
    verbosity: Literal["medium"] = "medium"

    def conversation(self) -> Conversation:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        if self.add_generation_prompt is self.continue_final_message:
            message = "add_generation_prompt must be false with continue_final_message, and true without it."
            raise RequestError(message, "add_generation_prompt")
        top = self.top_logprobs if self.logprobs else None
        choice = self.tool_choice
        return Conversation(
            self.messages,
            self.sampling(max_tokens=self.max_completion_tokens or self.max_tokens, logprobs=top),
            tools=[tool.model_dump(exclude_none=True) for tool in self.tools],
            tool_choice="required" if isinstance(choice, ChatTool) else choice,
            only_tool=choice.function.name if isinstance(choice, ChatTool) else None,
            parallel_tool_calls=self.parallel_tool_calls,
            variables=self.chat_template_kwargs or {},
            effort=self.reasoning_effort,
            ending="continue" if self.continue_final_message else "prompt",
        )


@router.post("/v1/chat/completions")
async def chat_completions(http: Request) -> Response:
    body = await read_body(http, ChatBody)
    conversation = replace(body.conversation(), adapter=chosen_adapter(http, body.model))
    job = await conversation.start(http, streams=body.stream)
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
    opening = [{"index": index, **role} for index in range(body.n)]
    write = _writer(conversation, http.app.state.service.engine.preprocessor, streams=body.stream)
    return await respond(
        body, job, write, opening, model=answering_model(http, body.model), kind=kind, id_prefix="chatcmpl"
    )


def _writer(conversation: Conversation, preprocessor: Preprocessor, *, streams: bool) -> Writer:
    replies: dict[int, Reply] = {}

    def write(index: int, request: EngineRequest, piece: Completion) -> Iterator[Choice]:
        if index not in replies:
            replies[index] = conversation.reader(preprocessor, request)
        reply, sent = replies[index], replies[index].call_count
        parts = reply.read(piece)
        calls = [part.as_openai() for part in parts if isinstance(part, Call)]
        delta: dict[str, Any] = {
            field: text
            for field in (REASONING, CONTENT)
            if (text := "".join(part.text for part in parts if isinstance(part, Text) and part.field == field))
        }
        reason = "tool_calls" if reply.call_count and piece.finish_reason == "stop" else piece.finish_reason
        entries = [_logprob(entry, preprocessor.grammars) for entry in piece.logprobs or ()]
        choice = {"index": index, "logprobs": {"content": entries, "refusal": None} if entries else None}
        if not streams:
            message = {"role": "assistant", "content": None if calls else "", "refusal": None, **delta}
            yield {**choice, "message": message | ({"tool_calls": calls} if calls else {}), "finish_reason": reason}
            return
        if calls:
            delta["tool_calls"] = [{"index": number, **call} for number, call in enumerate(calls, sent)]
        if delta or entries:
            yield {**choice, "delta": delta, "finish_reason": None}
        if reason:
            yield {"index": index, "delta": {}, "logprobs": None, "finish_reason": reason}

    return write


def _logprob(entry: Logprob, grammars: Grammars) -> dict[str, Any]:
    def describe(token: int, logprob: float) -> dict[str, Any]:
        raw = token_bytes(grammars, token)
        return {"token": raw.decode(errors="replace"), "logprob": finite(logprob), "bytes": list(raw)}

    return {**describe(entry.token_id, entry.logprob), "top_logprobs": [describe(*pair) for pair in entry.top.items()]}
