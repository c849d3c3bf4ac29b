"""From what a caller asks to a request that is known to be possible. It touches nothing that a step uses."""

import secrets
from collections.abc import Mapping
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

from elm.config import InferenceConfig
from elm.data import Chat
from elm.data.pictures import Pictures
from elm.data.tokens import head_of, require_unicode
from elm.errors import RequestError
from elm.infer.grammar import Grammars
from elm.infer.params import Defaults, SamplingParams
from elm.infer.prompt_images import PromptImages
from elm.infer.results import Completion, Generation
from elm.infer.sequence import Request, Sequence
from elm.infer.text import TextStream
from elm.layers.spec import ModelSpec

Prompt = Any
"""Plain text, token ids, or a conversation as a list of turns."""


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
        self.most_image_tokens: int | None = None
        """Set where an image must fit in one step."""
        self._reads_audio = spec.audio is not None
        self._eos_ids = defaults.eos_ids | chat.stop_ids
        self._leading_ids = chat.leading_ids
        self.grammars = Grammars(chat.tokenizer, vocab_size, self._eos_ids)

    def request(
        self,
        prompt: Prompt,
        params: SamplingParams | None,
        tools: Any = None,
        variables: Any = None,
        *,
        pictures: Pictures | None = None,
        folder: Path | None = None,
    ) -> Request:
        """`tools` and `variables` are for the template of a conversation. Only with a `folder` are paths opened."""
        if self._reads_audio:
            raise RequestError("This model reads sound, and not prompts. Use `transcribe`.", "prompt")
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if not isinstance(prompt, str | list | tuple):
            raise RequestError("A prompt must be text, token ids or a list of turns.", "prompt")
        if variables and (taken := sorted(variables.keys() & {"self", "messages", "tools"})):
            raise RequestError(f"chat_template_kwargs cannot set {taken[0]}. Remove it.", "chat_template_kwargs")
        is_chat = bool(prompt) and isinstance(prompt[0], Mapping)
        images = None
        if is_chat and (reader := self.chat.images):
            pictures = pictures or Pictures(reader, None, folder)
            turns = pictures.marked(prompt)
            text = self.chat.with_pictures(pictures).prompt_text(turns, tools, **variables or {})
            ids = self._encode(pictures.expanded(text, (), self.max_length)[0] if pictures.shown else text, "messages")
            images = self._checked(PromptImages(reader, pictures, ids)) if pictures.shown else None
        elif is_chat:
            ids = self._encode(self.chat.prompt_text(prompt, tools, **variables or {}), "messages")
        else:
            ids = self._plain_ids(prompt)
        params = self._complete(params or SamplingParams(), ids, images, "messages" if is_chat else "prompt")
        outputs = [Completion(index, logprobs=None if params.logprobs is None else []) for index in range(params.n)]
        request = Request(
            params,
            Generation(ids, outputs, None if params.prompt_logprobs is None else [None]),
            params.stop_token_ids | (frozenset() if params.ignore_eos else self._eos_ids),
            b"" if self._config.enable_prefix_caching else secrets.token_bytes(16),
            self._rotary_era,
            self._start_id,
            self._adapter,
        )
        if images is not None:
            request.images, request.media, request.whole_images = images, images.spans, bool(self.most_image_tokens)
        seed = secrets.randbits(64) if params.seed is None else params.seed
        matcher = None if params.json_schema is None else self.grammars.matcher(params.json_schema)
        if matcher is None and self._start_id is not None:
            matcher = self.defaults.matcher(params, self._start_id, self._eos_ids, self._vocab_size)
        decode = partial(self.chat.tokenizer.backend_tokenizer.decode, skip_special_tokens=params.skip_special_tokens)
        continues = not is_chat and self._start_id is None
        context, stops = ids if continues else [], (*params.stop, *self._config.extra_stops)
        for index in range(params.n):
            stream = TextStream(decode, context, stops)
            request.sequences.append(Sequence(request, index, seed, stream, matcher and matcher.deep_copy()))
        return request

    def _checked(self, images: PromptImages) -> PromptImages:
        largest = max(span.stop - span.start for span in images.spans)
        if self.most_image_tokens and largest > self.most_image_tokens:
            raise RequestError(
                f"An image has {largest} tokens, which this model reads in one step. "
                f"Raise inference.max_num_batched_tokens from {self.most_image_tokens}.",
                "messages",
            )
        return images

    def _plain_ids(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str) and self._start_id is not None:
            return self._encode(prompt, "prompt", add_special_tokens=True)
        if isinstance(prompt, str):
            ids = self._encode(prompt, "prompt")
            return ids if ids[: len(self._leading_ids)] == self._leading_ids else self._leading_ids + ids
        if len(prompt) > self.max_length:
            raise self._too_long("prompt", str(len(prompt)))
        if not all(issubclass(kind, Integral) for kind in set(map(type, prompt))):
            raise RequestError("Token ids must be whole numbers.", "prompt")
        return list(map(int, prompt))

    def _encode(self, text: str, source: str, add_special_tokens: bool = False) -> list[int]:
        if len(head_of(self.chat.tokenizer, text, self.max_length)) < len(text):
            raise self._too_long(source, "more than that")
        return self.chat.tokenizer.encode(require_unicode(text), add_special_tokens=add_special_tokens, verbose=False)

    def _too_long(self, source: str, size: str, advice: str = "") -> RequestError:
        limit = f"This model's maximum context length is {self.max_length} tokens."
        return RequestError(f"{limit} The prompt has {size}. Shorten the prompt{advice}.", source)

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
            raise self._too_long(source, size, " or lower max_tokens" if room > 0 else "")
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
        return self.defaults.fill(params, room)
