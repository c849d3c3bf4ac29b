"""POST /v1/chat/completions"""

from collections.abc import Iterator
from typing import Any, Literal

from fastapi import APIRouter, Request
from pydantic import Field, PositiveInt
from starlette.responses import Response

from elm.errors import RequestError
from elm.infer.grammar import Grammars
from elm.infer.intake import Intake
from elm.infer.params import SamplingParams, TopCount
from elm.infer.results import Completion, Logprob
from elm.infer.sequence import Request as EngineRequest
from elm.serve.guards import read_body
from elm.serve.protocol import Choice, Fields, GenerationBody, Writer, finite, respond, token_bytes
from elm.serve.service import Service
from elm.serve.tool_calls import ToolCallReader, calls_schema

router = APIRouter()


class Function(Fields):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Fields):
    type: Literal["function"]
    function: Function


class ChatBody(GenerationBody):
    messages: list[dict[str, Any]] = Field(min_length=1, max_length=10_000)
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: list[Tool] = Field([], max_length=128)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None
    # Clients send these with the values that ask for what elm does anyway.
    modalities: list[Literal["text"]] | None = None
    verbosity: Literal["medium"] = "medium"
    add_generation_prompt: Literal[True] = True
    continue_final_message: Literal[False] = False

    def callable_functions(self) -> list[Function]:
        functions = [] if self.tool_choice == "none" else [tool.function for tool in self.tools]
        if isinstance(self.tool_choice, Tool):
            return [function for function in functions if function.name == self.tool_choice.function.name]
        return functions

    def params(self) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        forced = {}
        if self.tool_choice not in ("none", "auto"):
            if not (functions := self.callable_functions()):
                raise RequestError("tool_choice asks for a function that tools does not list.", "tool_choice")
            forced["json_schema"] = calls_schema([function.model_dump() for function in functions])
        top = self.top_logprobs if self.logprobs else None
        return self.sampling(max_tokens=self.max_completion_tokens or self.max_tokens, logprobs=top, **forced)

    def variables(self, template: str) -> dict[str, Any]:
        """`reasoning_effort` reaches the template by the name that it knows."""
        given, effort = self.chat_template_kwargs or {}, self.reasoning_effort
        known = {"enable_thinking": effort != "none", "reasoning_effort": effort}
        own = {name: value for name, value in known.items() if effort and name in template}
        if effort not in (None, "none") and not own:
            raise RequestError("reasoning_effort: This model's chat template takes none.", "reasoning_effort")
        return own | given

    def requests(self, intake: Intake) -> list[EngineRequest]:
        tools = [tool.model_dump(exclude_none=True) for tool in self.tools]
        variables = self.variables(str(intake.chat.tokenizer.chat_template))
        return [intake.request(self.messages, self.params(), tools, variables)]


@router.post("/v1/chat/completions")
async def chat_completions(http: Request) -> Response:
    service: Service = http.app.state.service
    body, intake = await read_body(http, ChatBody), service.engine.intake
    job = await service.start(http.receive, body.n, lambda: body.requests(intake), streams=body.stream)
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
    opening = [{"index": index, **role} for index in range(body.n)]
    write = _writer(body, intake.grammars)
    return await respond(body, job, write, opening, model=http.app.state.model_name, kind=kind, id_prefix="chatcmpl")


def _writer(body: ChatBody, grammars: Grammars) -> Writer:
    names = {function.name for function in body.callable_functions()}
    readers = [ToolCallReader(names) for _ in range(body.n)]

    def write(index: int, _: EngineRequest, piece: Completion) -> Iterator[Choice]:
        reader, sent = readers[index], len(readers[index].calls)
        text = reader.feed(piece.text) + (reader.finish() if piece.finish_reason else "")
        calls = reader.calls[sent : None if body.parallel_tool_calls else 1]
        reason = "tool_calls" if reader.calls and piece.finish_reason == "stop" else piece.finish_reason
        entries = [_logprob(entry, grammars) for entry in piece.logprobs or ()]
        choice = {"index": index, "logprobs": {"content": entries, "refusal": None} if entries else None}
        if not body.stream:
            message = {"role": "assistant", "content": text if text or not calls else None, "refusal": None}
            yield {**choice, "message": message | ({"tool_calls": calls} if calls else {}), "finish_reason": reason}
            return
        delta: dict[str, Any] = {"content": text} if text else {}
        if calls:
            delta["tool_calls"] = [{"index": number, **call} for number, call in enumerate(calls, sent)]
        if delta or entries:
            yield {**choice, "delta": delta, "finish_reason": None}
        if reason:
            yield {"index": index, "delta": {}, "logprobs": None, "finish_reason": reason}

    return write


def _logprob(entry: Logprob, grammars: Grammars) -> dict[str, Any]:
    def spell(token: int, logprob: float) -> dict[str, Any]:
        raw = token_bytes(grammars, token)
        return {"token": raw.decode(errors="replace"), "logprob": finite(logprob), "bytes": list(raw)}

    return {**spell(entry.token_id, entry.logprob), "top_logprobs": [spell(*pair) for pair in entry.top.items()]}
