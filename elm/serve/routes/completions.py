"""POST /v1/completions"""

from collections.abc import Iterator
from functools import cache
from typing import Any, Literal

from fastapi import APIRouter, Request
from pydantic import NonNegativeInt
from starlette.responses import Response

from elm.config.schema.sampling import TopCount
from elm.errors import RequestError
from elm.infer.requests.preprocessor import Preprocessor
from elm.infer.requests.sequence import Completion, Logprob
from elm.infer.requests.sequence import Request as EngineRequest
from elm.infer.sampling.params import SamplingParams
from elm.serve.limits import answering_model, chosen_adapter, read_body
from elm.serve.protocol import Choice, GenerationBody, Writer, finite, respond, token_bytes
from elm.serve.service import Service

router = APIRouter()


class CompletionBody(GenerationBody):
    prompt: Any
    max_tokens: NonNegativeInt = 16
    logprobs: TopCount | None = None
    echo: bool = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    def prompts(self) -> list[Any]:
        many = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return self.prompt if many else [self.prompt]

    def requests(self, preprocessor: Preprocessor, adapter: str | None) -> list[EngineRequest]:
        if not all(isinstance(p, str) or (isinstance(p, list) and set(map(type, p)) <= {int}) for p in self.prompts()):
            raise RequestError("prompt must be a string, token ids, or a list of either.", "prompt")
        scored = self.logprobs if self.echo else None
        params = SamplingParams(
            **self.sampling(max_tokens=self.max_tokens, logprobs=self.logprobs, prompt_logprobs=scored)
        )
        return [preprocessor.request(prompt, params, adapter=adapter) for prompt in self.prompts()]


@router.post("/v1/completions")
async def completions(http: Request) -> Response:
    service: Service = http.app.state.service
    body, preprocessor = await read_body(http, CompletionBody), service.engine.preprocessor
    choices = len(body.prompts()) * body.n
    adapter, model = chosen_adapter(http, body.model), answering_model(http, body.model)
    job = await service.start(
        http.receive, choices, lambda: body.requests(preprocessor, adapter), streams=body.stream, echoes=body.echo
    )
    write = _writer(body, preprocessor)
    return await respond(body, job, write, model=model, kind="text_completion", id_prefix="cmpl")


def _writer(body: CompletionBody, preprocessor: Preprocessor) -> Writer:
    offsets: dict[int, int] = {}

    def write(index: int, request: EngineRequest, piece: Completion) -> Iterator[Choice]:
        text, entries = piece.text, list[Logprob | int](piece.logprobs or ())
        if body.echo and index not in offsets:
            prompt, result = body.prompts()[index // body.n], request.result
            is_whole = isinstance(prompt, str) and request.params.truncate_prompt_tokens is None
            text = (prompt if is_whole else preprocessor.decode(result.prompt_token_ids)) + text
            entries[:0] = [entry or result.prompt_token_ids[0] for entry in result.prompt_logprobs or ()]
        logprobs, offsets[index] = _logprobs(entries, offsets.get(index, 0), preprocessor)
        yield {
            "index": index,
            "text": text,
            "logprobs": None if body.logprobs is None else logprobs,
            "finish_reason": piece.finish_reason,
        }

    return write


def _logprobs(
    entries: list[Logprob | int], offset: int, preprocessor: Preprocessor
) -> tuple[dict[str, list[Any]], int]:
    """Return the columns and the offset after them. A bare id is a prompt's first token, which has no logprob."""

    @cache
    def token_text(token: int) -> str:
        try:
            return (raw := token_bytes(preprocessor.grammars, token)).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    columns: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
    for entry in entries:
        row: tuple[Any, ...]
        if isinstance(entry, int):
            token, row = entry, (None, None)
        else:
            token, likeliest = entry.token_id, {**entry.top, entry.token_id: entry.logprob}
            row = finite(entry.logprob), {token_text(other): finite(value) for other, value in likeliest.items()}
        for column, value in zip(columns.values(), (token_text(token), *row, offset), strict=True):
            column.append(value)
        # Every byte but a UTF-8 continuation begins a character.
        offset += sum(byte >> 6 != 2 for byte in token_bytes(preprocessor.grammars, token))
    return columns, offset
