"""From text, token ids or a conversation to a prompt's ids."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, NamedTuple

from elm.data import Chat
from elm.data.pictures import Pictures
from elm.data.tokens import head_of, require_unicode
from elm.errors import RequestError
from elm.infer.image_threads import on_image_thread
from elm.infer.prompt_images import PromptImages

Prompt = Any
"""Plain text, token ids, or a conversation as a list of turns."""
Ending = Literal["prompt", "continue", "none"]
"""Whether a conversation asks for a new reply, continues its last turn, or only ends."""


@dataclass(frozen=True)
class ChatOptions:
    tools: Any = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    """For the chat template."""
    ending: Ending = "prompt"
    pictures: Pictures | None = None
    folder: Path | None = None
    """Where relative paths are found. Without it, no path is opened."""


class EncodedPrompt(NamedTuple):
    ids: list[int]
    text: str | None = None
    """Of a conversation."""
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
        """A prompt that `must_fit`, and is far too long, is refused by its start."""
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
        chat, reader, pictures = self._chat, self._chat.images, None
        if reader:
            pictures = options.pictures or Pictures(reader, None, options.folder)
            turns, chat = pictures.marked(turns), chat.with_pictures(pictures)
        if options.ending == "prompt":
            text = chat.prompt_text(turns, options.tools, **options.variables)
        else:
            text = chat.open_text(turns, options.tools, options.variables, continues=options.ending == "continue")
        if not (reader and pictures and pictures.shown):
            return EncodedPrompt(self._encode(text, "messages", must_fit), text)
        expanded, _ = on_image_thread(partial(pictures.expanded, text, (), self._max_length))
        ids = self._encode(expanded, "messages", must_fit)
        return EncodedPrompt(ids, text, PromptImages(reader, pictures, ids))

    def _encode(self, text: str, source: str, must_fit: bool, add_special_tokens: bool = False) -> list[int]:
        tokenizer = self._chat.tokenizer
        if must_fit and len(head_of(tokenizer, text, self._max_length)) < len(text):
            raise self.too_long(source, "more than that")
        return tokenizer.encode(require_unicode(text), add_special_tokens=add_special_tokens, verbose=False)
