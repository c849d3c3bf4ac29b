"""POST /v1/completions"""

from collections.abc import AsyncIterator
from typing import Any, Literal

from fastapi import APIRouter, Request
from pydantic import NonNegativeInt
from starlette.responses import Response

from elm.errors import RequestError
from elm.infer.intake import Intake
from elm.infer.params import TopCount
from elm.infer.results import Logprob
from elm.serve.guards import read_body
from elm.serve.protocol import Choice, GenerationBody, finite, respond, token_bytes
from elm.serve.service import Job, Service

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
        prompts = self.prompt if many else [self.prompt]
        if not all(isinstance(p, str) or (isinstance(p, list) and set(map(type, p)) <= {int}) for p in prompts):
            raise RequestError("prompt must be a string, token ids, or a list of either.", "prompt")
        return prompts


@router.post("/v1/completions")
async def completions(http: Request) -> Response:
    service: Service = http.app.state.service
    body, intake = await read_body(http, CompletionBody), service.engine.intake
    prompts, scored = body.prompts(), body.logprobs if body.echo else None
    params = body.sampling(max_tokens=body.max_tokens, logprobs=body.logprobs, prompt_logprobs=scored)
    job = await service.start(
        http.receive, len(prompts) * body.n, body.stream, lambda: [intake.request(prompt, params) for prompt in prompts]
    )
    choices = _choices(body, prompts, job, intake)
    return await respond(body, job, choices, model=http.app.state.model_name, kind="text_completion", id_prefix="cmpl")


async def _choices(body: CompletionBody, prompts: list[Any], job: Job, intake: Intake) -> AsyncIterator[Choice]:
    offsets: dict[int, int] = {}
    async for index, request, piece in job.pieces():
        text, entries = piece.text, list[Logprob | int](piece.logprobs or ())
        if body.echo and index not in offsets:
            prompt, result = prompts[index // body.n], request.result
            text = (prompt if isinstance(prompt, str) else intake.chat.tokenizer.decode(prompt)) + text
            entries[:0] = [entry or result.prompt_token_ids[0] for entry in result.prompt_logprobs or ()]
        logprobs, offsets[index] = _logprobs(entries, offsets.get(index, 0), intake)
        yield {
            "index": index,
            "text": text,
            "logprobs": None if body.logprobs is None else logprobs,
            "finish_reason": piece.finish_reason,
        }


def _logprobs(entries: list[Logprob | int], offset: int, intake: Intake) -> tuple[dict[str, list[Any]], int]:
    """The columns, and the offset after them. A bare id is a prompt's first token, which has no probability."""

    def spell(token: int) -> str:
        try:
            return (raw := token_bytes(intake.grammars, token)).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    columns: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
    for entry in entries:
        row: tuple[Any, ...]
        if isinstance(entry, int):
            token, row = entry, (None, None)
        else:
            token, likeliest = entry.token_id, {**entry.top, entry.token_id: entry.logprob}
            row = finite(entry.logprob), {spell(other): finite(value) for other, value in likeliest.items()}
        for column, value in zip(columns.values(), (spell(token), *row, offset), strict=True):
            column.append(value)
        # Every byte but a UTF-8 continuation begins a character.
        offset += sum(byte >> 6 != 2 for byte in token_bytes(intake.grammars, token))
    return columns, offset
