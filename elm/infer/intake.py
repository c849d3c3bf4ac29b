"""Validate and tokenize a prompt into a `Request`. It shares no state with the step, so any thread may call it."""

import secrets
from collections.abc import Callable, Set
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from elm.config import InferenceConfig
from elm.data import Chat
from elm.data.parts import read_content
from elm.data.pictures import Pictures
from elm.errors import RequestError
from elm.infer.detokenizer import Detokenizer
from elm.infer.grammar import Grammars
from elm.infer.length_limits import LengthLimits, ReasoningBudget
from elm.infer.params import Defaults, SamplingParams
from elm.infer.prompt_images import PromptImages
from elm.infer.prompts import ChatOptions, EncodedPrompt, Prompt, PromptEncoder
from elm.infer.reply_syntax import Opening, ReplySyntax
from elm.infer.results import Completion, Generation
from elm.infer.sequence import Request, Sequence
from elm.infer.text import TextStream
from elm.layers.spec import ModelSpec


class Intake:
    def __init__(
        self,
        chat: Chat,
        config: InferenceConfig,
        defaults: Defaults,
        spec: ModelSpec,
        max_length: int,
        adapter: str | None,
    ) -> None:
        self.chat, self.max_length, vocab_size = chat, max_length, spec.vocab_size
        self._rotary_era = spec.rotary_era if spec.rotary_era(max_length) else None
        self._start_id = None if spec.encoder is None else spec.encoder.start_id
        self._config, self.defaults, self._vocab_size = config, defaults, vocab_size
        self._adapter = adapter
        self.adapter_ids = {name: number for number, name in enumerate(config.adapters, 1)}
        self.most_image_tokens: int | None = None
        """Set where an image must fit in one step."""
        self._reads_audio = spec.audio is not None
        self._eos_ids = defaults.eos_ids | chat.stop_ids
        self.encode = PromptEncoder(chat, max_length, has_encoder=self._start_id is not None)
        self.decode = Detokenizer(chat.tokenizer)
        self.grammars = Grammars(chat.tokenizer, vocab_size, self._eos_ids)

    @cached_property
    def syntax(self) -> ReplySyntax:
        return ReplySyntax(self.chat.tokenizer)

    def request(
        self,
        prompt: Prompt,
        params: SamplingParams | None,
        tools: Any = None,
        variables: Any = None,
        *,
        pictures: Pictures | None = None,
        folder: Path | None = None,
        adapter: str | None = None,
    ) -> Request:
        """`tools` and `variables` are for the template of a conversation. Without a `folder`, no path is opened."""
        params = params or SamplingParams()
        encoded = self._prompt(prompt, ChatOptions(tools, variables or {}, pictures=pictures, folder=folder), params)
        return self._request(encoded, params, adapter)

    def reply(
        self,
        messages: list[Any],
        params: SamplingParams,
        options: ChatOptions,
        *,
        calls: bool,
        adapter: str | None = None,
    ) -> Request:
        """For a reply that will be parsed. Its text keeps the markers of reasoning, and with `calls` theirs."""
        encoded = self._prompt(messages, options, params)
        begun = None
        if options.ending == "continue":
            begun = read_content(messages[-1].get("content") or "", "The last turn").text
        opening = self.syntax.opening(encoded.text or "", begun)
        return self._request(encoded, params, adapter, opening, self.syntax.markers(calls=calls))

    def _prompt(self, prompt: Prompt, options: ChatOptions, params: SamplingParams) -> EncodedPrompt:
        if self._reads_audio:
            raise RequestError("This model reads sound, and not prompts. Use `transcribe`.", "prompt")
        kept = params.truncate_prompt_tokens
        encoded = self.encode(prompt, options, must_fit=kept is None)
        if kept == -1:
            kept = max(1, self.max_length - (0 if self._start_id is not None else params.max_tokens or 1))
        if kept is None or len(encoded.ids) <= kept:
            return encoded
        if encoded.images is not None:
            raise RequestError("truncate_prompt_tokens cannot cut a prompt with images.", "truncate_prompt_tokens")
        return encoded._replace(ids=encoded.ids[-kept:])

    def _request(
        self,
        prompt: EncodedPrompt,
        params: SamplingParams,
        adapter: str | None,
        opening: Opening | None = None,
        markers: Set[int] = frozenset(),
    ) -> Request:
        ids, images = prompt.ids, prompt.images and self._checked(prompt.images)
        params = self._complete(params, ids, images, prompt.source)
        outputs = [Completion(index, logprobs=None if params.logprobs is None else []) for index in range(params.n)]
        request = Request(
            params,
            Generation(ids, outputs, None if params.prompt_logprobs is None else [None]),
            params.stop_token_ids | (frozenset() if params.ignore_eos else self._eos_ids),
            b"" if self._config.enable_prefix_caching else secrets.token_bytes(16),
            self._rotary_era,
            self._start_id,
            adapter or self._adapter,
            opening=opening,
            adapter_id=self._adapter_id(adapter),
        )
        if images is not None:
            request.images, request.media, request.whole_images = images, images.spans, bool(self.most_image_tokens)
        seed = secrets.randbits(64) if params.seed is None else params.seed
        matcher, decode = self._matcher(request, prompt), self._decoder(params, markers)
        is_begun = prompt.text is None or (opening is not None and opening.has_content)
        continues = is_begun and self._start_id is None
        context, stops = ids if continues else [], (*params.stop, *self._config.extra_stops)
        for index in range(params.n):
            stream = TextStream(decode, context, stops)
            request.sequences.append(Sequence(request, index, seed, stream, matcher and matcher.deep_copy()))
        return request

    def _adapter_id(self, name: str | None) -> int:
        if name is None:
            return 0
        if not isinstance(name, str) or name not in self.adapter_ids:
            known = ", ".join(self.adapter_ids) or "none"
            raise RequestError(f"There is no adapter {name!r:.200}. inference.adapters has {known}.", "adapter")
        return self.adapter_ids[name]

    def _checked(self, images: PromptImages) -> PromptImages:
        largest = max(span.stop - span.start for span in images.spans)
        if self.most_image_tokens and largest > self.most_image_tokens:
            raise RequestError(
                f"An image has {largest} tokens, which this model reads in one step. "
                f"Raise inference.max_num_batched_tokens from {self.most_image_tokens}.",
                "messages",
            )
        return images

    def _matcher(self, request: Request, prompt: EncodedPrompt) -> Any:
        params, constraint = request.params, request.params.constraint
        matcher = None if constraint is None else self.grammars.matcher(constraint, request.opening)
        if matcher is None and self._start_id is not None:
            matcher = self.defaults.matcher(params, self._start_id, self._eos_ids, self._vocab_size)
        budget = None
        if params.thinking_token_budget is not None:
            if prompt.text is None:
                raise RequestError("thinking_token_budget is for conversations.", "thinking_token_budget")
            budget = self._budget(
                params.thinking_token_budget, request.opening or self.syntax.opening(prompt.text, None)
            )
        if budget is None and not params.min_tokens:
            return matcher
        return LengthLimits(matcher, self._vocab_size, params.min_tokens, request.stop_ids, budget)

    def _budget(self, tokens: int, opening: Opening) -> ReasoningBudget | None:
        if opening.has_content:
            return None
        reasoning = opening.reasoning
        opener = "" if opening.is_reasoning else reasoning.open.strip()
        closing_ids = self.chat.tokenizer.encode(reasoning.close + reasoning.answer, add_special_tokens=False)
        bytes_of = self.grammars.vocabulary.decode_bytes
        return ReasoningBudget(tokens, opener.encode(), reasoning.close.encode(), closing_ids, bytes_of)

    def _decoder(self, params: SamplingParams, markers: Set[int]) -> Callable[[list[int]], str]:
        decode, special = self.decode, self.decode.special_ids
        if not (markers and params.skip_special_tokens):
            return partial(decode, skip_special_tokens=params.skip_special_tokens)
        return lambda ids: decode([at for at in ids if at in markers or at not in special], skip_special_tokens=False)

    def _complete(self, params: SamplingParams, ids: list[int], images: Any, source: str) -> SamplingParams:
        if not ids:
            raise RequestError("The prompt is empty.", source)
        room, wanted = self.max_length - len(ids), 1 if params.max_tokens is None else params.max_tokens
        if self._start_id is not None:
            if params.prompt_logprobs is not None:
                raise RequestError("An encoder-decoder gives its prompt no probabilities.", "prompt_logprobs")
            room = self.max_length if room >= 0 else -1
        if wanted > room:
            size = f"{len(ids)}, and the answer needs {wanted}"
            raise self.encode.too_long(source, size, " or lower max_tokens" if room > 0 else "")
        for name, tokens in (
            # An image's token is never looked up, and may lie beyond the table.
            (source, {*ids} - {ids[images.spans[0].start]} if images else ids),
            ("logit_bias", params.logit_bias),
            ("stop_token_ids", params.stop_token_ids),
        ):
            if outside := [token for token in tokens if not 0 <= token < self._vocab_size]:
                raise RequestError(
                    f"{name}: {outside[0]} is outside the vocabulary of {self._vocab_size} tokens.", name
                )
        params = self.defaults.fill(params, room)
        if params.min_tokens > (params.max_tokens or 0):
            raise RequestError(
                f"min_tokens is above the {params.max_tokens} tokens that the answer may have.", "min_tokens"
            )
        return params
