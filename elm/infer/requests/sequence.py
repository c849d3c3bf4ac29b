"""A request, and the sequences that answer it."""

import hashlib
import secrets
from array import array
from collections.abc import Callable, Set
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from elm.errors import ElmError, RequestError
from elm.infer.lookup import Lookup
from elm.infer.requests.detokenizer import TextStream
from elm.infer.requests.images import MediaSpan, PromptImages
from elm.infer.requests.reply_syntax import Opening
from elm.infer.sampling.constraints import LengthLimits, TokenMatcher
from elm.infer.sampling.params import SamplingParams
from elm.infer.sampling.sampler import pack_settings
from elm.layers.state import StateKind

FinishReason = Literal["stop", "length", "abort", "error"]
PENDING = -1
"""Stands in a chunk for the token that an earlier step samples, which only the device knows yet."""


class Logprob(NamedTuple):
    """A token's log-probability under the model's raw distribution, before temperature, penalties and masks."""

    token_id: int
    logprob: float
    top: dict[int, float]
    """The log-probabilities of the likeliest token ids at this position, best first."""


@dataclass(slots=True)
class Completion:
    """One of a request's `n` answers or, in a stream, the next piece of the answer numbered `index`.

    A stop token is in `token_ids` but not in `text`. `logprobs` is None unless `SamplingParams.logprobs` is set, and
    `finish_reason` is None until the answer has ended.
    """

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] | None = None
    finish_reason: FinishReason | None = None


@dataclass(slots=True)
class Generation:
    """The result for one prompt. `outputs` holds its `n` answers, so `result.outputs[0].text` is the first."""

    prompt_token_ids: list[int]
    outputs: list[Completion]
    prompt_logprobs: list[Logprob | None] | None = None
    """The log-probabilities of the prompt's tokens, if they were requested. The first entry is None."""
    cached_tokens: int = 0
    """The number of prompt tokens that came from the prefix cache."""

    def get_text(self) -> str:
        """Return the text of the first answer."""
        return self.outputs[0].text


@dataclass(eq=False)
class Request:
    params: SamplingParams
    result: Generation
    stop_ids: Set[int]
    cache_salt: bytes
    """Only requests with the same salt share pages."""
    rope_range: Callable[[int], int] | None = None
    """This is `ModelSpec.rope_range`, if the RoPE frequencies depend on the sequence's length as in LongRoPE."""
    start_id: int | None = None
    """The decoder's first token, if an encoder reads the prompt."""
    adapter: str | None = None
    media: tuple[MediaSpan, ...] = ()
    images: PromptImages | None = None
    whole_images: bool = False
    """Whether no step may end inside an image."""
    source: Any = None
    """The audio that the encoder reads, if any. The prompt is then the decoder's."""
    sequences: list["Sequence"] = field(default_factory=list)
    listener: Callable[[Completion], None] | None = None
    """A callback for each new piece of an answer."""
    error: ElmError | None = None
    """Why an answer has the finish reason `error`, unless a whole step failed."""
    opening: Opening | None = None
    """Where a reply that will be parsed begins."""
    adapter_id: int = 0
    """The index of `adapter` in `inference.adapters`, counted from 1."""
    group: object = None
    """The requests of one HTTP call have the same value. Groups share the slots, and None counts as no group."""

    @property
    def finished(self) -> bool:
        return all(output.finish_reason for output in self.result.outputs)


class BlockHashes:
    """Each page's hash chains the one before it, and so stands for the whole prefix."""

    def __init__(self, tokens: list[int], media: tuple[MediaSpan, ...], *keys: object) -> None:
        """`tokens` may grow. The `keys` are whatever else changes every page, such as the adapter."""
        self.root = hashlib.sha256(repr(keys).encode()).digest()
        self._tokens, self._media = tokens, media
        self._hashes: list[bytes] = []

    def of_page(self, page: int, page_size: int) -> bytes:
        while (count := len(self._hashes)) <= page:
            start, stop = count * page_size, (count + 1) * page_size
            digest = hashlib.sha256(self._hashes[-1] if count else self.root)
            digest.update(array("i", self._tokens[start:stop]))
            for span in self._media:
                if span.start < stop and start < span.stop:
                    digest.update(repr(span).encode())
            self._hashes.append(digest.digest())
        return self._hashes[page]


class Sequence:
    def __init__(self, request: Request, index: int, seed: int, text: TextStream, matcher: TokenMatcher | None) -> None:
        params = request.params
        self.request, self.output, self.text = request, request.result.outputs[index], text
        self.tokens = list(request.result.prompt_token_ids) if request.start_id is None else [request.start_id]
        self.prompt_length = len(self.tokens)
        self.max_length = self.prompt_length + (params.max_tokens or 0)
        self.adjusted = bool(
            params.presence_penalty
            or params.frequency_penalty
            or params.repetition_penalty not in (None, 1)
            or params.logit_bias
        )
        self.key = np.random.SeedSequence([seed % 2**64, index]).generate_state(2)
        self._set_matcher(matcher)
        self.source: Any = (request.source or []) if request.start_id is None else request.result.prompt_token_ids
        """The tokens or the audio that an encoder reads."""
        self.needs_encoding = False
        self.num_computed = 0
        """The number of tokens that are in the KV cache or the recurrent state, once the started steps are over."""
        self.num_pending = 0
        """The number of tokens that started steps sample, and that the host has not read yet."""
        self.removals = 0
        """How often the sequence has lost its slot. The results of steps that began before that are dropped."""
        self.pages: dict[StateKind, list[int]] = {}
        """The sequence's row of each page table, while it runs."""
        self.slot = -1
        self.rope_range = self.rope_range_at(self.prompt_length)
        self.private_salt = b""
        """This is set once the sequence must share no pages."""
        self.block_hashes = self._new_hashes()
        self.lookup: Lookup | None = None
        """The index for draft tokens, from when they are first wanted until the sequence ends."""

    @property
    def length(self) -> int:
        return len(self.tokens) + self.num_pending

    def stop_sharing(self) -> None:
        self.private_salt = secrets.token_bytes(16)
        self.block_hashes = self._new_hashes()

    def rope_range_at(self, length: int) -> int:
        return 0 if self.request.rope_range is None else self.request.rope_range(length)

    def update_rope_range(self) -> bool:
        """Return True if the last token changed the RoPE frequencies, which invalidates the KV cache."""
        before, self.rope_range = self.rope_range, self.rope_range_at(len(self.tokens))
        if self.rope_range != before:
            self.block_hashes = self._new_hashes()
        return self.rope_range != before

    @property
    def scores_prompt(self) -> bool:
        scored = self.request.result.prompt_logprobs
        return scored is not None and self.output.index == 0 and len(scored) < self.prompt_length

    def accept(self, token: int, logprob: Logprob | None) -> None:
        if len(self.tokens) == self.max_length:
            return self.end("length")
        if self.matcher is not None and not self.matcher.consume_token(token):
            cause = f"The schema or grammar could not be followed: {self.matcher.get_error()[:500]}"
            self.request.error = RequestError(cause, "json_schema")
            return self.end("error")
        self.tokens.append(token)
        if isinstance(self.matcher, LengthLimits) and self.matcher.is_spent:
            self._set_matcher(self.matcher.grammar)
        self.text.may_stop = len(self.tokens) - self.prompt_length > self.request.params.min_tokens
        is_stop = token in self.request.stop_ids
        piece = Completion(self.output.index, "" if is_stop else self.text.add(token), [token], logprob and [logprob])
        if is_stop or self.text.stopped or (self.matcher is not None and self.matcher.is_stopped()):
            piece.finish_reason = "stop"
        elif len(self.tokens) == self.max_length:
            piece.finish_reason = "length"
        self._emit(piece)

    def end(self, reason: FinishReason) -> None:
        self._emit(Completion(self.output.index, finish_reason=reason))

    def set_key(self, key: np.ndarray) -> None:
        self.key = key
        self._set_matcher(self.matcher)

    def _set_matcher(self, matcher: TokenMatcher | None) -> None:
        self.matcher, first_timestamp = matcher, getattr(matcher, "first_timestamp", 0)
        self.settings = pack_settings(
            self.request.params, self.key, self.adjusted, matcher is not None, first_timestamp
        )

    def _new_hashes(self) -> BlockHashes:
        request, salt = self.request, self.private_salt or self.request.cache_salt
        return BlockHashes(self.tokens, request.media, salt, request.adapter, self.rope_range, self.source)

    def _emit(self, piece: Completion) -> None:
        output = self.output
        if piece.finish_reason:
            piece.text += self.text.flush()
            self.lookup = None
        output.text += piece.text
        output.token_ids += piece.token_ids
        if output.logprobs is not None:
            output.logprobs += piece.logprobs or ()
        output.finish_reason = piece.finish_reason
        if piece.finish_reason and self.request.finished:
            # A request and its sequences hold each other, which would keep the images until the next collection.
            self.request.images = None
        if self.request.listener is not None:
            self.request.listener(piece)


@dataclass(slots=True)
class Chunk:
    """A sequence's part of one step."""

    sequence: Sequence
    start: int
    tokens: list[int]
    samples: int
    """The number of tokens to sample: none in mid-prefill, and several with draft tokens."""
    masks: list[bytes] | None = None
    """The matcher's mask for each sample, if drafting has computed them."""
