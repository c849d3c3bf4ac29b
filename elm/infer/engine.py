"""The engine: requests go in, and each step moves all of them on."""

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
from elm.ops.finite import not_finite

Params = SamplingParams | list[SamplingParams] | None
Turns = list[dict[str, Any]]
Adapters = str | list[str | None] | None


class Engine:
    """Whoever waits for a result takes the steps, so calls from several threads share batches."""

    def __init__(
        self,
        model: LanguageModel,
        preprocessor: Preprocessor,
        capacity: Capacity,
        *,
        num_draft_tokens: int = 0,
        int8_cache: bool = False,
        draft: LanguageModel | None = None,
    ) -> None:
        self.tokenizer = preprocessor.chat.tokenizer
        self.preprocessor = preprocessor
        self.scheduler = Scheduler(capacity)
        self.runner = Runner(model, capacity, int8_cache)
        self._draft = None if draft is None else Runner(draft, capacity, int8_cache, drafts=True)
        self.runners = [self.runner, *filter(None, [self._draft])]
        self._num_draft_tokens = num_draft_tokens
        self._lock = threading.RLock()

    def generate(
        self, prompts: Prompt | Iterable[Prompt], sampling_params: Params = None, *, adapter: Adapters = None
    ) -> list[Generation]:
        """One result for each prompt, in order. `sampling_params` serve all, or are a list with one for each.

        `adapter` is a name in `inference.adapters` or None for the base, and may be such a list too.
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
        """`generate` for a conversation, or a list of them, with tools and variables for the template."""
        pairs = _pair_up(messages, sampling_params)
        if not all(isinstance(turns, list | tuple) and turns and isinstance(turns[0], Mapping) for turns, _ in pairs):
            raise RequestError(
                'A conversation is a list of turns such as {"role": "user", "content": "Hi"}.', "messages"
            )
        return self.complete(self._requests(pairs, adapter, tools, template_kwargs))

    def stream(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None, *, adapter: str | None = None
    ) -> Iterator[Completion]:
        """The answer in pieces, one for each token. Closing the iterator ends the request."""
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
        """Compile everything now, and not when a request first needs it."""
        with self._lock:
            for runner in self.runners:
                runner.warm_up()

    def set_weights(self, model: LanguageModel) -> None:
        """Use the weights of a model of the same architecture, without copying them. The prefix cache is dropped."""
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
        chunks, admitted = self.scheduler.schedule()
        if admitted and self.runner.leader is None and jax.process_count() > 1:
            agree_on(admitted, self.scheduler)
        for runner in self.runners if admitted else ():
            runner.admit(admitted)
        if self._num_draft_tokens:
            add_draft_tokens(chunks, self.scheduler, self._num_draft_tokens, self._draft)
        (reports, *later), hidden = self.runner.run(chunks, self.scheduler.steps_ahead(chunks))
        row = offset = 0
        for chunk in chunks:
            if chunk.sequence.slot >= 0 and chunk.sequence.scores_prompt:
                self._score_prompt(chunk, np.asarray(hidden)[offset:])
            if chunk.sequence.slot >= 0:  # It has lost its slot if its request failed in this step.
                self._advance(chunk, reports[row : row + chunk.samples])
            row, offset = row + chunk.samples, offset + len(chunk.tokens)
        for reports in later:
            for row, sequence in enumerate(chunk.sequence for chunk in chunks):
                if sequence.slot >= 0:
                    decode = Chunk(sequence, sequence.num_computed, sequence.tokens[-1:], 1)
                    self._advance(decode, reports[row : row + 1])

    def _advance(self, chunk: Chunk, reports: np.ndarray) -> None:
        sequence, top = chunk.sequence, chunk.sequence.request.params.logprobs
        num_known = len(chunk.tokens) - max(chunk.samples - 1, 0)
        sequence.num_computed = chunk.start + num_known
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
        """Its logits are not finite. A NaN may have come from another request's pages, so it runs once more alone."""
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
        """A step broke off, perhaps by Ctrl-C, so neither the pools nor their page tables can be trusted."""
        old, self.scheduler = self.scheduler, Scheduler(self.scheduler.capacity)
        self.scheduler.waiting, self.scheduler.preemptions = old.waiting, old.preemptions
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
