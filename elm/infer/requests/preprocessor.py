"""Validate and tokenize a prompt into a `Request`. It shares no state with the step, so any thread may call it."""

import secrets
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field
from functools import cached_property, partial
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, NamedTuple

from elm.config import InferenceConfig
from elm.data import Chat
from elm.data.chat.messages import read_content
from elm.data.media.markers import ImageMarkers
from elm.data.tokens import head_of, require_unicode
from elm.errors import RequestError
from elm.infer.requests.detokenizer import Detokenizer, TextStream
from elm.infer.requests.images import PromptImages, on_image_thread
from elm.infer.requests.reply_syntax import Opening, ReplySyntax
from elm.infer.requests.sequence import Completion, Generation, Request, Sequence
from elm.infer.sampling.constraints import LengthLimits, ReasoningBudget, TokenMatcher
from elm.infer.sampling.grammar import Grammars
from elm.infer.sampling.params import Defaults, SamplingParams
from elm.layers.spec import ModelSpec

Prompt = Any
"""Plain text, token ids, or a conversation as a list of turns."""
Tools = list[dict[str, Any]] | None
"""Function declarations in OpenAI's form, for the chat template."""
Ending = Literal["prompt", "continue", "none"]
"""Whether a conversation asks for a new reply, continues its last turn, or only ends."""


@dataclass(frozen=True)
class ChatOptions:
    tools: Tools = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    """Variables for the chat template."""
    ending: Ending = "prompt"
    image_markers: ImageMarkers | None = None
    folder: Path | None = None
    """Where relative paths are found. Without it, no path is opened."""


class EncodedPrompt(NamedTuple):
    ids: list[int]
    text: str | None = None
    """The rendered text, if the prompt is a conversation."""
    images: PromptImages | None = None

    @property
    def source(self) -> str:
        """The field of a request that an error names."""
        return "prompt" if self.text is None else "messages"


class PromptEncoder:
    def __init__(self, chat: Chat, max_length: int, *, has_encoder: bool) -> None:
        self._chat, self._max_length, self._has_encoder = chat, max_length, has_encoder
        self._leading_ids = chat.leading_ids

    def __call__(self, prompt: Prompt, options: ChatOptions, *, must_fit: bool = True) -> EncodedPrompt:
        """Tokenize a prompt. If it `must_fit` but is far too long, only its start is tokenized before the error."""
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if not isinstance(prompt, str | list | tuple):
            raise RequestError("A prompt must be text, token ids or a list of turns.", "prompt")
        if taken := sorted(options.variables.keys() & {"self", "messages", "tools"}):
            raise RequestError(f"chat_template_kwargs cannot set {taken[0]}. Remove it.", "chat_template_kwargs")
        if prompt and isinstance(prompt[0], Mapping):
            return self._conversation(prompt, options, must_fit)
        if isinstance(prompt, str):
            ids = self._encode(prompt, "prompt", must_fit, add_special_tokens=self._has_encoder)
            is_led = self._has_encoder or ids[: len(self._leading_ids)] == self._leading_ids
            return EncodedPrompt(ids if is_led else self._leading_ids + ids)
        if must_fit and len(prompt) > self._max_length:
            raise self.too_long("prompt", str(len(prompt)))
        if not all(issubclass(kind, Integral) for kind in set(map(type, prompt))):
            raise RequestError("Token ids must be whole numbers.", "prompt")
        return EncodedPrompt(list(map(int, prompt)))

    def too_long(self, source: str, size: str, advice: str = "") -> RequestError:
        limit = f"This model's maximum context length is {self._max_length} tokens."
        return RequestError(f"{limit} The prompt has {size}. Shorten the prompt{advice}.", source)

    def _conversation(self, turns: Any, options: ChatOptions, must_fit: bool) -> EncodedPrompt:
        chat, reader, image_markers = self._chat, self._chat.images, None
        if reader:
            image_markers = options.image_markers or ImageMarkers(reader, None, options.folder)
            turns, chat = image_markers.marked(turns), chat.with_markers(image_markers)
        if options.ending == "prompt":
            text = chat.prompt_text(turns, options.tools, **options.variables)
        else:
            text = chat.open_text(turns, options.tools, options.variables, continues=options.ending == "continue")
        if not (reader and image_markers and image_markers.shown):
            return EncodedPrompt(self._encode(text, "messages", must_fit), text)
        expanded, _ = on_image_thread(partial(image_markers.expanded, text, (), self._max_length))
        ids = self._encode(expanded, "messages", must_fit)
        return EncodedPrompt(ids, text, PromptImages(reader, image_markers, ids))

    def _encode(self, text: str, source: str, must_fit: bool, add_special_tokens: bool = False) -> list[int]:
        tokenizer = self._chat.tokenizer
        if must_fit and len(head_of(tokenizer, text, self._max_length)) < len(text):
            raise self.too_long(source, "more than that")
        return tokenizer.encode(require_unicode(text), add_special_tokens=add_special_tokens, verbose=False)


class Preprocessor:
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
        self._rope_range = spec.rope_range if spec.rope_range(max_length) else None
        self._start_id = None if spec.encoder is None else spec.encoder.start_id
        self._config, self.defaults, self._vocab_size = config, defaults, vocab_size
        self._adapter = adapter
        self.adapter_ids = {name: number for number, name in enumerate(config.adapters, 1)}
        self.most_image_tokens: int | None = None
        """The most tokens in an image, if each image must fit in one step."""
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
        tools: Tools = None,
        variables: Mapping[str, Any] | None = None,
        *,
        image_markers: ImageMarkers | None = None,
        folder: Path | None = None,
        adapter: str | None = None,
    ) -> Request:
        """Make a request. `tools` and `variables` go to the chat template. Without `folder`, no path is opened."""
        params = params or SamplingParams()
        options = ChatOptions(tools, variables or {}, image_markers=image_markers, folder=folder)
        return self._request(self._prompt(prompt, options, params), params, adapter)

    def reply(
        self,
        messages: list[Any],
        params: SamplingParams,
        options: ChatOptions,
        *,
        calls: bool,
        adapter: str | None = None,
    ) -> Request:
        """Make a request whose reply will be parsed, so its text keeps the markers of reasoning and of any `calls`."""
        encoded = self._prompt(messages, options, params)
        begun = None
        if options.ending == "continue":
            begun = read_content(messages[-1].get("content") or "", "The last turn").text
        opening = self.syntax.opening(encoded.text or "", begun)
        return self._request(encoded, params, adapter, opening, self.syntax.markers(calls=calls))

    def _prompt(self, prompt: Prompt, options: ChatOptions, params: SamplingParams) -> EncodedPrompt:
        if self._reads_audio:
            raise RequestError("This model reads audio, not prompts. Use `transcribe`.", "prompt")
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
            self._rope_range,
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

    def _matcher(self, request: Request, prompt: EncodedPrompt) -> TokenMatcher | None:
        params, constraint = request.params, request.params.constraint
        matcher = None if constraint is None else self.grammars.matcher(constraint, request.opening)
        if matcher is None and self._start_id is not None:
            matcher = self.defaults.matcher(params, self._start_id, self._eos_ids, self._vocab_size)
        budget = None
        if params.thinking_token_budget is not None:
            if prompt.text is None:
                raise RequestError("thinking_token_budget applies only to conversations.", "thinking_token_budget")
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
        decode = self.decode
        if not (markers and params.skip_special_tokens):
            return partial(decode, skip_special_tokens=params.skip_special_tokens)
        skipped = decode.special_ids - markers
        return lambda ids: decode([token for token in ids if token not in skipped])

    def _complete(
        self, params: SamplingParams, ids: list[int], images: PromptImages | None, source: str
    ) -> SamplingParams:
        if not ids:
            raise RequestError("The prompt is empty.", source)
        room, wanted = self.max_length - len(ids), 1 if params.max_tokens is None else params.max_tokens
        if self._start_id is not None:
            if params.prompt_logprobs is not None:
                raise RequestError("An encoder-decoder gives no log-probabilities for its prompt.", "prompt_logprobs")
            room = self.max_length if room >= 0 else -1
        if wanted > room:
            size = f"{len(ids)}, and the answer needs {wanted}"
            raise self.encode.too_long(source, size, " or lower max_tokens" if room > 0 else "")
        for name, tokens in (
            # The image token is never looked up, so it may lie outside the vocabulary.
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
