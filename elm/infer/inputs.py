"""From what a caller gives a classifier or an embedder to tokens that are known to fit."""

import copy
from collections.abc import Mapping
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

from elm.console import notice_once
from elm.data import Chat
from elm.data.tokens import head_of, require_unicode
from elm.errors import RequestError
from elm.models.description import Description
from elm.models.sentence_transformers import EmbeddingSettings


class Encoded(NamedTuple):
    ids: list[int]
    types: list[int] | None = None


class InputReader:
    def __init__(self, chat: Chat, description: Description, max_length: int) -> None:
        self.chat, self.max_length, self._spec = chat, max_length, description.spec
        embeds = description.task == "embedding"
        settings = EmbeddingSettings.read(description.repository) if embeds else EmbeddingSettings()
        self._cut_at, self._lower, self._prompt = settings.max_length, settings.lower_case, settings.prompt
        if settings.cuts and not self._cut_at:
            self._cut_at = min(chat.tokenizer.model_max_length, self._spec.max_positions)
        if self._prompt:
            notice_once(f"Each text is preceded by the checkpoint's default prompt, {self._prompt!r:.200}.")
        # Truncating changes a tokenizer's own settings. With one for each way, threads need not take turns.
        self._cutting = None
        if self._cut_at:
            self._cutting = partial(copy.deepcopy(chat.tokenizer), truncation=True, max_length=self._cut_at)
            self._cutting("")
        chat.tokenizer("")

    def read_all(self, inputs: Any) -> list[Encoded]:
        """One input, or a list of them."""
        inputs = inputs.tolist() if hasattr(inputs, "tolist") else inputs
        is_list = isinstance(inputs, list | tuple) and inputs and not _is_ids(inputs) and not _is_turns(inputs)
        return [self.read(each) for each in (inputs if is_list else [inputs])]

    def read(self, given: Any) -> Encoded:
        """A text, token ids, a list of turns, or `{"text": ..., "text_pair": ...}`."""
        encoded = self._encode(given)
        if not encoded.ids:
            raise RequestError("An input is empty.", "input")
        if len(encoded.ids) > self.max_length:
            raise RequestError(
                f"This model's maximum context length is {self.max_length} tokens, and an input has at least "
                f"{len(encoded.ids)}. Shorten it.",
                "input",
            )
        if outside := [token for token in encoded.ids if not 0 <= token < self._spec.vocab_size]:
            raise RequestError(f"The token id {outside[0]} is outside the model's vocabulary.", "input")
        return encoded

    def _encode(self, given: Any) -> Encoded:
        if isinstance(given, list | tuple) and _is_ids(given):
            return Encoded(list(map(int, given)))
        if isinstance(given, list | tuple) and _is_turns(given):
            return Encoded(self.chat.rendered_ids(given, max_length=self.max_length))
        is_pair = isinstance(given, Mapping) and given.keys() == {"text", "text_pair"}
        texts = [given["text"], given["text_pair"]] if is_pair else [given]
        if not all(isinstance(text, str) for text in texts):
            raise RequestError("An input is a text, token ids, a list of turns, or `text` with `text_pair`.", "input")
        texts[0] = self._prompt + texts[0]
        texts = [require_unicode(self._head(text.lower() if self._lower else text)) for text in texts]
        typed = is_pair and self._spec.embedding.token_types > 1
        tokens = self.chat.tokenizer(*texts, return_token_type_ids=typed, verbose=False)
        if self._cutting and len(tokens["input_ids"]) > (self._cut_at or 0):
            notice_once(f"Texts are cut to {self._cut_at} tokens, as the checkpoint asks.")
            tokens = self._cutting(*texts, return_token_type_ids=typed)
        return Encoded(tokens["input_ids"], tokens.get("token_type_ids"))

    def _head(self, text: str) -> str:
        """No more of a long text than is kept, or shows that it is too long."""
        if self._cut_at and self.chat.tokenizer.truncation_side == "left":
            return text
        return head_of(self.chat.tokenizer, text, self._cut_at or self.max_length)


def _is_ids(items: Any) -> bool:
    return all(isinstance(item, Integral) and not isinstance(item, bool) for item in items)


def _is_turns(items: Any) -> bool:
    return all(isinstance(item, Mapping) and "text_pair" not in item for item in items)
