"""The engine as the routes see it: jobs that are admitted, followed, and dropped when their client leaves."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any, TypeVar

from starlette.types import Receive

from elm.config import InferenceConfig
from elm.errors import RequestError
from elm.infer.engine import Engine
from elm.infer.results import Completion
from elm.infer.sequence import Request
from elm.serve.admission import Admission, wait_for_disconnect
from elm.serve.errors import SERVER_FAULT, ApiError
from elm.serve.metrics import Metrics
from elm.serve.offload import on_thread
from elm.serve.worker import Worker

T = TypeVar("T")
MAX_REPLY_TOKENS = 2**22
"""In all choices of a reply, counting echoed prompts and each token of `top_logprobs`."""


class Job:
    """The engine's requests for one HTTP request. Its choices are numbered through all of them."""

    def __init__(self, requests: list[Request], streams: bool, echoes: bool, metrics: Metrics, arrival: float) -> None:
        self.requests, self.choices = requests, sum(request.params.n for request in requests)
        self._streams, self._metrics, self._arrival, self._begun = streams, metrics, arrival, False
        self.echoes = echoes
        self._tokens_left = MAX_REPLY_TOKENS - sum(_echoed_tokens(request) for request in requests if echoes)
        if self._tokens_left < 0:
            raise _too_large()
        self._loop = asyncio.get_running_loop()
        self._pieces: asyncio.Queue[tuple[int, Request, Completion]] = asyncio.Queue()
        for number, request in enumerate(requests):
            request.listener = partial(self._on_piece, number * request.params.n, request)
            request.group = self

    async def pieces(self) -> AsyncIterator[tuple[int, Request, Completion]]:
        """Each piece with its choice's number. A job that does not stream gives each choice whole."""
        unfinished = self.choices
        while unfinished:
            choice, request, piece = await self._pieces.get()
            if self._tokens_left < 0:
                raise _too_large()
            if piece.finish_reason == "abort":
                raise ApiError(499, "The client has left.")
            if piece.finish_reason == "error":
                if isinstance(request.error, RequestError):
                    raise ApiError(400, str(request.error), "response_format")
                raise request.error or ApiError(500, SERVER_FAULT)
            unfinished -= piece.finish_reason is not None
            yield choice, request, piece

    def usage(self) -> dict[str, Any]:
        results = [request.result for request in self.requests]
        prompt = sum(len(result.prompt_token_ids) for result in results)
        completion = sum(len(output.token_ids) for result in results for output in result.outputs)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(result.cached_tokens for result in results)},
        }

    def _on_piece(self, first_choice: int, request: Request, piece: Completion) -> None:
        """Runs on the engine's thread."""
        if not self._begun and piece.token_ids:
            self._begun = True
            self._metrics.first_token.observe(time.monotonic() - self._arrival)
        if piece.finish_reason and request.finished:
            self._metrics.count(request.result)
            self._metrics.duration.observe(time.monotonic() - self._arrival)
        self._tokens_left -= len(piece.token_ids) * (1 + (request.params.logprobs or 0))
        if piece.finish_reason or self._tokens_left < 0 or (self._streams and (piece.text or piece.logprobs)):
            sent = piece if self._streams else request.result.outputs[piece.index]
            self._loop.call_soon_threadsafe(self._pieces.put_nowait, (first_choice + piece.index, request, sent))


def _echoed_tokens(request: Request) -> int:
    return request.params.n * len(request.result.prompt_token_ids) * (1 + (request.params.prompt_logprobs or 0))


def _too_large() -> ApiError:
    return ApiError(
        400,
        f"The reply would hold more than {MAX_REPLY_TOKENS:,} tokens, counting echoed prompts and the likeliest "
        "tokens of logprobs. Lower n, max_tokens or logprobs.",
        code="reply_too_large",
    )


class Service:
    def __init__(self, engine: Engine, config: InferenceConfig) -> None:
        self.engine, self.worker, self.metrics = engine, Worker(engine), Metrics(engine)
        self.registry = self.metrics.registry
        self.admission = Admission(config)
        self._watchers: set[asyncio.Task[None]] = set()

    async def start(
        self,
        receive: Receive,
        choices: int,
        prepare: Callable[[], list[Request]],
        *,
        streams: bool,
        echoes: bool = False,
    ) -> Job:
        """`prepare` renders, tokenizes and builds grammars, which can be slow, so it runs on a thread."""
        if choices > (limit := self.admission.limit):
            raise ApiError(400, f"The request asks for {choices} answers, and the server takes {limit} at once.", "n")
        self.admission.acquire(choices)
        arrival = time.monotonic()
        try:
            job = Job(await on_thread(prepare), streams, echoes, self.metrics, arrival)
        except BaseException:
            self.admission.release(choices)
            raise
        self.worker.call(partial(self.engine.submit, *job.requests))
        self._watchers.add(watcher := asyncio.create_task(self._abort_on_disconnect(receive, job)))
        watcher.add_done_callback(self._watchers.discard)
        return job

    async def run_on_thread(self, work: Callable[[], T]) -> T:
        """Run work that needs no step, such as counting tokens. It takes a place in the queue."""
        with self.admission.holding(1):
            return await on_thread(work)

    async def _abort_on_disconnect(self, receive: Receive, job: Job) -> None:
        try:
            await wait_for_disconnect(receive)
        finally:
            self.admission.release(job.choices)
            self.worker.call(partial(self.engine.abort, *job.requests))
