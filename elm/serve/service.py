"""The engine as the routes see it: jobs that are admitted, followed, and dropped when their client leaves."""

import asyncio
import threading
import time
import traceback
from collections.abc import AsyncIterator, Callable
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from starlette.types import Receive

from elm.config import InferenceConfig
from elm.console import warn
from elm.errors import RequestError
from elm.infer.engine import Engine
from elm.infer.multihost import HostLostError
from elm.infer.requests.sequence import Completion, Generation, Request
from elm.serve.errors import SERVER_ERROR, ApiError
from elm.serve.limits import Admission, on_thread, wait_for_disconnect

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)
T = TypeVar("T")
MAX_REPLY_TOKENS = 2**22
"""The limit over all choices of a reply, counting echoed prompts and each token of `top_logprobs`."""


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        for name, meaning, read in (
            ("sequences_running", "Sequences in the batch.", lambda: len(engine.scheduler.running)),
            ("sequences_waiting", "Sequences in the queue.", lambda: len(engine.scheduler.waiting)),
            ("kv_pages", "Pages of the KV pools.", lambda: engine.scheduler.state.num_pages),
            ("kv_pages_free", "Pages that no sequence holds.", lambda: engine.scheduler.state.num_free_pages),
            ("preemptions", "Times that a sequence gave up its pages.", lambda: engine.scheduler.preemptions),
        ):
            Gauge(f"elm_{name}", meaning, registry=registry).set_function(read)
        self._finished = Counter("elm_completions", "Answers, by how they ended.", ["reason"], registry=registry)
        self._prompt = Counter("elm_prompt_tokens", "Tokens of prompts.", registry=registry)
        self._cached = Counter("elm_cached_tokens", "Prompt tokens from the prefix cache.", registry=registry)
        self._generated = Counter("elm_generated_tokens", "Tokens of answers.", registry=registry)
        self.first_token, self.duration = (
            Histogram(f"elm_{name}_seconds", meaning, buckets=SECONDS, registry=registry)
            for name, meaning in (("first_token", "Time to a request's first token."), ("request", "Time to its last."))
        )

    def count(self, result: Generation) -> None:
        self._prompt.inc(len(result.prompt_token_ids))
        self._cached.inc(result.cached_tokens)
        for output in result.outputs:
            self._finished.labels(output.finish_reason).inc()
            self._generated.inc(len(output.token_ids))


class Worker(threading.Thread):
    def __init__(self, engine: Engine) -> None:
        super().__init__(name="engine", daemon=True)
        self._engine = engine
        self._tasks: SimpleQueue[Callable[[], object] | None] = SimpleQueue()

    def call(self, task: Callable[[], object]) -> None:
        """Have `task` run between two steps."""
        self._tasks.put(task)

    def stop(self) -> None:
        self._tasks.put(None)
        self.join()

    def run(self) -> None:
        engine, tasks = self._engine, self._tasks
        while task := engine.step if engine.busy and tasks.empty() else tasks.get():
            try:
                task()
            except HostLostError:  # Each step now ends its requests with an error, until the server has stopped.
                pass
            except Exception:  # The engine has ended the requests of that step, and can go on.
                warn(traceback.format_exc())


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
        """Yield each piece with its choice's index. A job that does not stream yields each choice whole."""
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
                raise request.error or ApiError(500, SERVER_ERROR)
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
        """This runs on the engine's thread."""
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
            raise ApiError(400, f"The request asks for {choices} answers, but the server takes {limit} at once.", "n")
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
