"""What chat and text completions share: request fields, log-probabilities and the envelope of a response."""

import json
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterable
from functools import partial
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator
from starlette.responses import Response, StreamingResponse

from elm.errors import ElmError, RequestError
from elm.infer.requests.sequence import Completion, Request
from elm.infer.sampling.grammar import Grammars
from elm.serve.errors import JSON, describe
from elm.serve.limits import dumps, in_bulk, with_list
from elm.serve.service import Job

Choice = dict[str, Any]
Writer = Callable[[int, Request, Completion], Iterable[Choice]]
"""Turns a piece of the choice with that index into what the client receives."""
SMALL_PIECE_TOKENS = 256
"""A larger piece is serialised on a thread."""
# OpenAI's value for a token that is all but impossible. JSON has no infinity.
LEAST_LOGPROB = -9999.0


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        """A client that sends an answer back writes null for each field of its own type that elm did not set."""
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given


class MetadataFields(Fields):
    """OpenAI's fields for billing and monitoring. They do not change the answer."""

    user: str | None = None
    metadata: dict[str, Any] | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: Literal["in_memory", "in-memory", "24h"] | None = None
    service_tier: Literal["auto", "default"] = "auto"


class SamplingFields(Fields):
    """What the Responses and Messages APIs take alike, vLLM's additions included."""

    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    chat_template_kwargs: dict[str, Any] = {}

    def sampling(self) -> dict[str, Any]:
        return self.model_dump(include=SamplingFields.model_fields.keys() - {"chat_template_kwargs"})


def as_text_part(kind: str) -> Callable[[Any], Any]:
    """Return a validator that accepts plain text in place of a list of parts."""
    return lambda given: [{"type": kind, "text": given}] if isinstance(given, str) else given


class StreamOptions(Fields):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class NamedSchema(Fields):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    definition: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class GenerationBody(MetadataFields):
    """Fields that are not named here go to `SamplingParams`, which refuses those that it does not know."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    n: int = Field(1, ge=1, le=128)
    temperature: float | None = Field(None, ge=0, le=2)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    store: Literal[False] = False

    def sampling(self, **fields: Any) -> dict[str, Any]:
        """Return the fields of `SamplingParams`."""
        extra, form = self.model_extra or {}, self.response_format
        if hidden := sorted(extra.keys() & {"json_schema", "prompt_logprobs"}):
            raise RequestError(f"{hidden[0]}: This parameter is not supported.", hidden[0])
        if (form.type == "json_schema") != (form.json_schema is not None):
            raise RequestError("response_format: json_schema goes with the type json_schema.", "response_format")
        schema = {"type": "object"} if form.type == "json_object" else form.json_schema and form.json_schema.definition
        return {"json_schema": schema, **extra, **fields, "n": self.n, "temperature": self.temperature}


def token_bytes(grammars: Grammars, token: int) -> bytes:
    return grammars.vocabulary.decode_bytes([token])


def finite(logprob: float) -> float:
    return logprob if logprob > LEAST_LOGPROB else LEAST_LOGPROB


async def respond(
    body: GenerationBody,
    job: Job,
    write: Writer,
    opening: Iterable[Choice] = (),
    *,
    model: str,
    kind: str,
    id_prefix: str,
) -> Response:
    """Send the job's choices as one JSON body, or as a stream that begins with `opening`."""
    head = {"id": f"{id_prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}
    if not body.stream:
        ordered = sorted([pair async for pair in _written(job, write)])
        whole = partial(with_list, head | {"usage": job.usage()}, "choices", [text for _, text in ordered])
        large = sum(len(text) for _, text in ordered) > 2**20
        return Response(await in_bulk(lambda: whole().encode(), large=large), media_type=JSON)

    async def events() -> AsyncIterator[str]:
        fields = head | ({"usage": None} if body.stream_options.include_usage else {})
        try:
            for choice in opening:
                yield _event(json.dumps(fields | {"choices": [choice]}))
            async for _, text in _written(job, write):
                yield _event(with_list(fields, "choices", [text]))
            if body.stream_options.include_usage:
                yield _event(json.dumps(head | {"choices": [], "usage": job.usage()}))
        except ElmError as error:
            yield _event(json.dumps(describe(error)[1]))
        yield _event("[DONE]")

    return event_stream(events())


def event_stream(events: AsyncIterator[str]) -> Response:
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(events, media_type="text/event-stream", headers=headers)


async def _written(job: Job, write: Writer) -> AsyncIterator[tuple[int, str]]:
    """Yield each choice, or part of one, as JSON with its index."""

    def serialise(dump: Callable[[Choice], str], *arguments: Any) -> list[str]:
        return list(map(dump, write(*arguments)))

    begun = set()
    async for index, request, piece in job.pieces():
        tokens = len(piece.token_ids)
        if job.echoes and index not in begun:
            tokens += len(request.result.prompt_token_ids)
        begun.add(index)
        large = tokens * (1 + (request.params.logprobs or 0)) > SMALL_PIECE_TOKENS
        for text in await in_bulk(
            partial(serialise, dumps if large else json.dumps, index, request, piece), large=large
        ):
            yield index, text


def _event(data: str) -> str:
    return f"data: {data}\n\n"
