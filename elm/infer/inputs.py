"""From what a caller gives a classifier or an embedder to tokens that are known to fit."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

from elm.console import notice_once
from elm.data import Chat
from elm.data.tokens import head_of, require_unicode
from elm.errors import RequestError
from elm.infer.cancellation import raise_if_cancelled
from elm.infer.pair_template import PairTemplate
from elm.infer.spans import read_question_to_answer, read_text_to_tag
from elm.models.description import Description
from elm.models.sentence_transformers import EmbeddingSettings, PairSettings, add_lower_casing

_WINDOWED = {"token-classification": read_text_to_tag, "question-answering": read_question_to_answer}


class Encoded(NamedTuple):
    ids: list[int]
    types: list[int] | None = None


class InputReader:
    def __init__(self, chat: Chat, description: Description, max_length: int) -> None:
        self.chat, self.max_length, self._spec = chat, max_length, description.spec
        embeds = description.task == "embedding"
        settings = EmbeddingSettings.read(description.repository) if embeds else EmbeddingSettings()
        self.task, self.settings, self._cut_at = description.task, settings, settings.max_length
        if settings.cuts and not self._cut_at:
            self._cut_at = min(chat.tokenizer.model_max_length, self._spec.max_positions)
        self._pairs, self._only_pairs = PairSettings(), description.is_decoder
        self._template: PairTemplate | None = None
        if description.is_decoder or (self.task == "sequence-classification" and len(description.labels) == 1):
            self._read_pair_settings(description)
        if prompt := settings.prompt or self._pairs.prompt:
            notice_once(f"Each text is preceded by the checkpoint's default prompt, {prompt!r:.200}.")
        if settings.lower_case or self._pairs.lower_case:
            add_lower_casing(chat.tokenizer)
        # Truncating changes a tokenizer's settings. A copy that always truncates lets threads share both.
        self._cutting = None
        if self._cut_at:
            self._cutting = partial(copy.deepcopy(chat.tokenizer), truncation=True, max_length=self._cut_at)
            self._cutting("")
        chat.tokenizer("")

    def _read_pair_settings(self, description: Description) -> None:
        self._pairs = pairs = PairSettings.read(description.repository)
        required = description.is_decoder or bool(pairs.uses_template)
        self._template = PairTemplate.find(self.chat, pairs, required=required)
        # A limit that the checkpoint chose cuts a pair. The model's own limit refuses it.
        if pairs.is_saved and (limit := pairs.max_length or self.chat.tokenizer.model_max_length) < self.max_length:
            self._cut_at = limit

    def read_all(self, inputs: Any, prompt_name: str | None = None) -> list[Any]:
        """One input, or a list of them."""
        inputs = inputs.tolist() if hasattr(inputs, "tolist") else inputs
        is_list = isinstance(inputs, list | tuple) and len(inputs) > 0
        if self.task not in _WINDOWED:
            is_list = is_list and not _is_ids(inputs) and not _is_turns(inputs)
        return [self.read(each, prompt_name) for each in (inputs if is_list else [inputs])]

    def read(self, given: Any, prompt_name: str | None = None) -> Any:
        """A text, token ids, a list of turns, or `{"text": ..., "text_pair": ...}`. Some tasks have their own forms."""
        prompt = self.settings.prompt_named(prompt_name)
        if self.task in _WINDOWED:
            windowed = _WINDOWED[self.task](given, self.chat.tokenizer, self.max_length)
            self._require_known(windowed.ids)
            return windowed
        is_pair = isinstance(given, Mapping) and given.keys() == {"text", "text_pair"}
        if self._only_pairs and not is_pair:
            raise RequestError(
                "This model is a reranker. Give a query as `text`, and a document as `text_pair`.", "input"
            )
        if isinstance(given, list | tuple) and (_is_ids(given) or _is_turns(given)):
            if prompt_name is not None:
                raise RequestError("prompt_name applies only to texts.", "prompt_name")
            ids = list(map(int, given)) if _is_ids(given) else self.chat.rendered_ids(given, max_length=self.max_length)
            return self._checked(Encoded(ids))
        texts = [given["text"], given["text_pair"]] if is_pair else [given]
        if not all(isinstance(text, str) for text in texts):
            raise RequestError("An input is a text, token ids, a list of turns, or `text` with `text_pair`.", "input")
        return self.read_pair(prompt + texts[0], texts[1]) if is_pair else self.read_texts([prompt + texts[0]])

    def read_pair(self, query: str, document: str, cut_at: int | None = None) -> Encoded:
        """With a cross-encoder's prompt and template. The document loses what is beyond `cut_at` tokens in all."""
        if (template := self._template) is None:
            return self.read_texts([self._pairs.prompt + query, document], cut_at)
        query, document = (require_unicode(self._head(text)) for text in (query, document))
        ids = template.ids(query, document)
        if self._cut_at and len(ids) > self._cut_at:
            self._announce_cut()
            ids = template.cut(ids, self._cut_at)
        if cut_at is not None and len(ids) > cut_at:
            if len(template.ids(query, "")) >= cut_at:
                raise _nothing_left(cut_at)
            ids = template.cut(ids, cut_at)
        return self._checked(Encoded(ids))

    def read_texts(self, texts: Sequence[str], cut_at: int | None = None) -> Encoded:
        """One text or a pair, with no prompt added. The last loses what is beyond `cut_at` tokens in all."""
        texts = [require_unicode(self._head(text)) for text in texts]
        typed = len(texts) == 2 and self._spec.embedding.token_types > 1
        tokens = self.chat.tokenizer(*texts, return_token_type_ids=typed, verbose=False)
        if self._cutting and len(tokens["input_ids"]) > (self._cut_at or 0):
            self._announce_cut()
            tokens = self._cutting(*texts, return_token_type_ids=typed)
        ids, types = tokens["input_ids"], tokens.get("token_type_ids")
        if cut_at is not None and (excess := len(ids) - cut_at) > 0:
            last = [at for at, number in enumerate(tokens.sequence_ids()) if number == len(texts) - 1]
            if excess >= len(last):
                raise _nothing_left(cut_at)
            for each in filter(None, (ids, types)):
                del each[last[-excess] : last[-1] + 1]
        return self._checked(Encoded(ids, types))

    def _announce_cut(self) -> None:
        notice_once(f"Texts are cut to {self._cut_at} tokens, as the checkpoint asks.")

    def _checked(self, encoded: Encoded) -> Encoded:
        if not encoded.ids:
            raise RequestError("An input is empty.", "input")
        if len(encoded.ids) > self.max_length:
            raise RequestError(
                f"This model's maximum context length is {self.max_length} tokens, and an input has at least "
                f"{len(encoded.ids)}. Shorten it.",
                "input",
            )
        self._require_known(encoded.ids)
        return encoded

    def _require_known(self, ids: list[int]) -> None:
        raise_if_cancelled()
        if outside := [token for token in ids if not 0 <= token < self._spec.vocab_size]:
            raise RequestError(f"The token id {outside[0]} is outside the model's vocabulary.", "input")

    def _head(self, text: str) -> str:
        """The start of a long text: enough to fill the limit, or to show that the text exceeds it."""
        if self._cut_at and self.chat.tokenizer.truncation_side == "left":
            return text
        return head_of(self.chat.tokenizer, text, self._cut_at or self.max_length)


def _nothing_left(cut_at: int) -> RequestError:
    return RequestError(f"A cut at {cut_at} tokens leaves nothing of a document. Shorten the query.", "query")


def _is_ids(items: Any) -> bool:
    return all(isinstance(item, Integral) and not isinstance(item, bool) for item in items)


def _is_turns(items: Any) -> bool:
    return all(isinstance(item, Mapping) and "text_pair" not in item for item in items)
