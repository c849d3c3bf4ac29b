"""The generation engine, which batches requests continuously over a paged KV cache."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from math import isnan
from numbers import Integral
from pathlib import Path
from typing import Any

import jax
import numpy as np

from elm.errors import RequestError
from elm.infer.capacity import Capacity
from elm.infer.multihost import agree_on
from elm.infer.requests.preprocessor import Preprocessor, Prompt, Tools
from elm.infer.requests.sequence import Chunk, Completion, FinishReason, Generation, Request, Sequence
from elm.infer.runner import Runner, read_report
from elm.infer.sampling.params import SamplingParams
from elm.infer.scheduler import Scheduler
from elm.infer.speculation import add_draft_tokens
from elm.infer.step import LanguageModel
from elm.ops.runtime import not_finite

Params = SamplingParams | list[SamplingParams] | None
Turns = list[dict[str, Any]]
Adapters = str | list[str | None] | None


class Engine:
    """Generates text with continuous batching and a prefix cache. Build one with `elm.build_engine`.

    It is thread-safe: a caller that waits for a result runs the steps, so calls from several threads share batches. An
    invalid prompt or parameter raises `RequestError`.

        engine = elm.build_engine("HuggingFaceTB/SmolLM2-135M-Instruct")
        print(engine.generate("Once upon", elm.SamplingParams(max_tokens=32))[0].get_text())
    """

    def __init__(
        self,
        model: LanguageModel,
        preprocessor: Preprocessor,
        capacity: Capacity,
        *,
        draft: LanguageModel | None = None,
    ) -> None:
        self.tokenizer = preprocessor.chat.tokenizer
        self.preprocessor = preprocessor
        self.scheduler = Scheduler(capacity)
        self.runner = Runner(model, capacity)
        self._draft = None if draft is None else Runner(draft, capacity, drafts=True)
        self.runners = [self.runner, *filter(None, [self._draft])]
        self._lock = threading.RLock()
        self._started: deque[list[tuple[Chunk, int]]] = deque()
        """The steps whose results are unread: each chunk, with its sequence's `removals` at the start."""

    def generate(
        self, prompts: Prompt | Iterable[Prompt], sampling_params: Params = None, *, adapter: Adapters = None
    ) -> list[Generation]:
        """Complete the prompts, and return a `Generation` for each, in order.

        A prompt is text, token ids or a list of turns. `sampling_params` is one value for all prompts, or a list with
        one for each. So is `adapter`, which is a name in `inference.adapters`, or None for the base model.

            engine.generate(["Once upon", "In 1969"], elm.SamplingParams(temperature=0))[1].outputs[0].text
        """
        pairs = _pair_up(prompts, sampling_params)
        return self.complete(self._requests(pairs, adapter))

    def chat(
        self,
        messages: Turns | Iterable[Turns],
        sampling_params: Params = None,
        tools: Tools = None,
        *,
        adapter: Adapters = None,
        **template_kwargs: Any,
    ) -> list[Generation]:
        """Reply to a conversation or to a list of them, and return a `Generation` for each.

        `tools` are function declarations, which go to the chat template with `template_kwargs`. The other arguments are
        as for `generate`.

            engine.chat([{"role": "user", "content": "Hi"}], enable_thinking=False)[0].get_text()
        """
        pairs = _pair_up(messages, sampling_params)
        if not all(isinstance(turns, list | tuple) and turns and isinstance(turns[0], Mapping) for turns, _ in pairs):
            raise RequestError(
                'A conversation is a list of turns such as {"role": "user", "content": "Hi"}.', "messages"
            )
        return self.complete(self._requests(pairs, adapter, tools, template_kwargs))

    def stream(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None, *, adapter: str | None = None
    ) -> Iterator[Completion]:
        """Yield one prompt's answer as a `Completion` for each token. Closing the iterator aborts the request.

        for piece in engine.stream("Once upon"):
            print(piece.text, end="")
        """
        return self.follow(self.preprocessor.request(prompt, sampling_params, folder=Path(), adapter=adapter))

    def _requests(
        self,
        pairs: list[tuple[Prompt, SamplingParams | None]],
        adapter: Adapters,
        tools: Tools = None,
        variables: Mapping[str, Any] | None = None,
    ) -> list[Request]:
        names = adapter if isinstance(adapter, list | tuple) else [adapter] * len(pairs)
        if len(names) != len(pairs):
            raise RequestError(f"There are {len(pairs)} prompts and {len(names)} adapters.", "adapter")
        return [
            self.preprocessor.request(prompt, params, tools, variables, folder=Path(), adapter=name)
            for (prompt, params), name in zip(pairs, names, strict=True)
        ]

    def follow(self, request: Request) -> Iterator[Completion]:
        pieces: deque[Completion] = deque()
        request.listener = pieces.append
        self.submit(request)
        try:
            unfinished = request.params.n
            while unfinished:
                while not pieces:
                    self.step()
                unfinished -= pieces[0].finish_reason is not None
                yield pieces.popleft()
            _raise_failure(request)
        finally:
            self.abort(request)

    def complete(self, requests: list[Request]) -> list[Generation]:
        try:
            self.submit(*requests)
            for request in requests:
                while not request.finished:
                    self.step()
                _raise_failure(request)
        finally:
            self.abort(*requests)
        return [request.result for request in requests]

    def warm_up(self) -> None:
        """Compile the steps for all batch sizes now, instead of when a request first needs each."""
        with self._lock:
            for runner in self.runners:
                runner.warm_up()

    def set_weights(self, model: LanguageModel) -> None:
        """Use the weights of `model` without copying them, and clear the prefix cache.

        `model` must have the same architecture, dtypes, adapter and mesh, and no request may be running.
        """
        with self._lock:
            if self.busy:
                raise RequestError("Weights cannot change while requests are running.")
            self.runner.set_weights(model)
            self.scheduler.state.reset_prefix_cache()

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def submit(self, *requests: Request) -> None:
        with self._lock:
            self.scheduler.waiting.extend(sequence for request in requests for sequence in request.sequences)

    def abort(self, *requests: Request, reason: FinishReason = "abort") -> None:
        with self._lock:
            for sequence in (sequence for request in requests for sequence in request.sequences):
                if not sequence.output.finish_reason:
                    self.scheduler.remove(sequence)
                    sequence.end(reason)

    def step(self) -> None:
        with self._lock:
            if not self.busy:
                return
            try:
                self._step()
            except BaseException:
                self._recover()
                raise

    def _step(self) -> None:
        """Start a step, and read the oldest. On an accelerator that is the one before, so the device stays busy."""
        chunks, admitted = self.scheduler.schedule()
        if admitted and self.runner.leader is None and jax.process_count() > 1:
            agree_on(admitted, self.scheduler)
        for runner in self.runners if admitted else ():
            runner.admit(admitted)
        overlaps, steps = self.scheduler.capacity.overlaps, 1
        if chunks:
            steps = add_draft_tokens(chunks, self.scheduler, self._draft)
            self.runner.run(chunks, 1 if overlaps else steps)
            self._started.append([(chunk, chunk.sequence.removals) for chunk in chunks])
            for chunk in chunks:
                self.scheduler.start(chunk)
        while len(self._started) >= (steps if overlaps and self.busy else 1):
            self._read(self._started.popleft())

    def _read(self, started: list[tuple[Chunk, int]]) -> None:
        (reports, *later), hidden = self.runner.read()
        row = offset = 0
        for chunk, removals in started:
            sequence = chunk.sequence
            if sequence.removals == removals and sequence.scores_prompt:
                self._score_prompt(chunk, np.asarray(hidden)[offset:])
            # A sequence may have ended, failed or been preempted since the step began.
            if sequence.removals == removals and chunk.samples:
                self._advance(chunk, reports[row : row + chunk.samples])
            row, offset = row + chunk.samples, offset + len(chunk.tokens)
        for reports in later:
            for row, sequence in enumerate(chunk.sequence for chunk, _ in started):
                if sequence.slot >= 0:
                    self.scheduler.start(decode := Chunk(sequence, sequence.num_computed, sequence.tokens[-1:], 1))
                    self._advance(decode, reports[row : row + 1])

    def _advance(self, chunk: Chunk, reports: np.ndarray) -> None:
        sequence, top = chunk.sequence, chunk.sequence.request.params.logprobs
        num_known = len(chunk.tokens) - chunk.samples + 1
        sequence.num_pending -= 1
        for index, token in enumerate(reports[:, 0].tolist()):
            if isnan(reports[index].view(np.float32)[1]):
                return self._retry_or_fail(sequence)
            sequence.accept(token, None if top is None else read_report(reports[index], top))
            if sequence.output.finish_reason:
                self.scheduler.remove(sequence)
                return
            if chunk.tokens[num_known + index : num_known + index + 1] != [token]:
                return
            # A state that cannot be rewound has not taken the draft token in, and gets it again in the next step.
            if self.scheduler.state.rewindable:
                sequence.num_computed += 1

    def _score_prompt(self, chunk: Chunk, hidden: np.ndarray) -> None:
        request = chunk.sequence.request
        scored = request.result.prompt_logprobs
        assert scored is not None and request.params.prompt_logprobs is not None
        targets = request.result.prompt_token_ids[len(scored) : chunk.start + len(chunk.tokens) + 1]
        new = self.runner.score(hidden[len(scored) - 1 - chunk.start :], targets, request.params.prompt_logprobs)
        if any(isnan(entry.logprob) for entry in new):
            return self._fail(request)
        scored += new

    def _retry_or_fail(self, sequence: Sequence) -> None:
        """Rerun a sequence with non-finite logits once without shared pages, which may have held the NaN."""
        if sequence.private_salt:
            return self._fail(sequence.request)
        self.scheduler.requeue(sequence)
        sequence.stop_sharing()
        self.scheduler.state.reset_prefix_cache()

    def _fail(self, request: Request) -> None:
        request.error = not_finite("logits", self.runner.model.runtime.dtype)
        self.abort(request, reason="error")
        self.scheduler.state.reset_prefix_cache()

    def _recover(self) -> None:
        """Reset the KV cache after a step was interrupted, perhaps by Ctrl-C, since it can no longer be trusted."""
        old, self.scheduler = self.scheduler, Scheduler(self.scheduler.capacity)
        self.scheduler.waiting, self.scheduler.preemptions = old.waiting, old.preemptions
        self._started.clear()
        for sequence in old.running:
            if not sequence.output.finish_reason:
                sequence.end("error")
        for runner in self.runners:
            runner.reset()


def _pair_up(prompts: Any, params: Params) -> list[tuple[Prompt, SamplingParams | None]]:
    prompts = [prompts] if isinstance(prompts, str) else list(prompts)
    if prompts and isinstance(prompts[0], Integral | Mapping):
        prompts = [prompts]
    if not isinstance(params, list | tuple):
        return [(prompt, params) for prompt in prompts]
    if len(params) != len(prompts):
        raise RequestError(f"There are {len(prompts)} prompts and {len(params)} sets of parameters.")
    return list(zip(prompts, params, strict=True))


def _raise_failure(request: Request) -> None:
    if request.error:
        raise request.error
    if any(output.finish_reason == "error" for output in request.result.outputs):
        raise RuntimeError("A step that this request shared with another call failed.")
