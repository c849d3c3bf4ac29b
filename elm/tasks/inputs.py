"""Reading a predictor's inputs: from what a caller gives to token ids that fit the model."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple, Self

from elm.console import notice_once
from elm.data.chat.messages import read_text
from elm.data.chat.replies import shared_length
from elm.data.chat.template import Chat
from elm.data.rows import SHAPES, Row, has_prompt, is_turns, listing, read_conversation, read_prompt
from elm.data.tokenizer import Tokenizer
from elm.data.tokens import head_of, require_unicode
from elm.errors import CheckpointError, DataError, RequestError
from elm.models.description import Description
from elm.models.sentence_transformers import EmbeddingSettings, PairSettings, add_lower_casing

_cancelled: ContextVar[Event | None] = ContextVar("cancelled", default=None)


_PROBES = "first probe", "second probe"


class Encoded(NamedTuple):
    ids: list[int]
    types: list[int] | None = None


@contextmanager
def cancelled_by(event: Event) -> Iterator[None]:
    """Make reading and predicting raise `CancelledError` in this block once `event` is set."""
    token = _cancelled.set(event)
    try:
        yield
    finally:
        _cancelled.reset(token)


def raise_if_cancelled() -> None:
    if (event := _cancelled.get()) is not None and event.is_set():
        raise CancelledError


@dataclass(frozen=True)
class PairTemplate:
    """A chat template that renders a query and a document for a reranker."""

    tokenizer: Tokenizer
    prompt: str
    """The system message."""
    variables: Mapping[str, Any]
    takes_parts: bool = False

    @classmethod
    def find(cls, chat: Chat, settings: PairSettings, *, required: bool) -> Self | None:
        """Return None if the model reads the two texts as the tokenizer joins them.

        A template for chats may render any role, so unless it is `required`, it must name these two.
        """
        text = str(chat.tokenizer.chat_template).replace("'", '"')
        names_roles = '"query"' in text and '"document"' in text
        if chat.has_template and (required or (settings.uses_template is None and names_roles)):
            plain = cls(chat.tokenizer, settings.prompt, {**settings.template_kwargs, **chat.template_kwargs})
            for template in (plain, replace(plain, takes_parts=True)):
                with suppress(RequestError):
                    if all(probe in template._render(*_PROBES) for probe in _PROBES):
                        return template
        if required:
            raise CheckpointError(
                "This reranker needs a chat template that renders the roles query and document. "
                "Set model.chat_template to its own."
            )
        return None

    def ids(self, query: str, document: str) -> list[int]:
        return self.tokenizer.encode(self._render(query, document), add_special_tokens=False, verbose=False)

    def cut(self, ids: list[int], length: int) -> list[int]:
        """Truncate to `length`, but keep the template's suffix, where the score is read."""
        ends = [self.ids(text, text)[::-1] for text in ("0", "1 2 3 4")]
        kept = min(shared_length(*ends), length)
        return ids[: length - kept] + ids[len(ids) - kept :]

    def _render(self, query: str, document: str) -> str:
        texts = ({"system": self.prompt} if self.prompt else {}) | {"query": query, "document": document}
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if self.takes_parts else text}
            for role, text in texts.items()
        ]
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **self.variables)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise RequestError(f"The chat template failed: {str(error).rstrip('.')}.", "query") from error


class InputReader:
    """Reads texts, token ids, conversations and pairs. A task with other inputs has a subclass."""

    media_fields: tuple[str, ...] = ()
    reads_context = False

    def __init__(
        self, chat: Chat, description: Description, max_length: int, settings: EmbeddingSettings | None = None
    ) -> None:
        self.chat, self.max_length, self._spec = chat, max_length, description.spec
        self.settings = settings = settings or EmbeddingSettings()
        self._cut_at = settings.max_length
        if settings.cuts and not self._cut_at:
            self._cut_at = min(chat.tokenizer.model_max_length, self._spec.max_positions)
        self._pairs, self._only_pairs = PairSettings(), description.is_decoder
        self._template: PairTemplate | None = None
        if scores_pairs(description):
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
        self._pairs = pairs = PairSettings.read(description.checkpoint)
        required = description.is_decoder or bool(pairs.uses_template)
        self._template = PairTemplate.find(self.chat, pairs, required=required)
        # A limit that the checkpoint chose cuts a pair. The model's own limit refuses it.
        if pairs.is_saved and (limit := pairs.max_length or self.chat.tokenizer.model_max_length) < self.max_length:
            self._cut_at = limit

    def read_all(self, inputs: Any, prompt_name: str | None = None, folder: Path | None = None) -> list[Any]:
        """Read one input, or a list of them. Without a `folder`, no path is opened."""
        inputs = inputs.tolist() if hasattr(inputs, "tolist") else inputs
        is_list = isinstance(inputs, list | tuple) and len(inputs) > 0 and not self.is_one_input(inputs)
        return [self.read(given, prompt_name, folder) for given in (inputs if is_list else [inputs])]

    def is_one_input(self, items: Sequence[Any]) -> bool:
        return _is_ids(items) or _is_turns(items)

    def read_flags(self, prompt: str | None, context: str | None, images: list[str]) -> Any:
        """Read `--prompt`, `--context` and `--image`."""
        if images:
            raise DataError("--image needs a model that reads images.")
        return self.read(prompt)

    def read_row(self, row: Row) -> Any:
        """Read a row of `--input`."""
        prompt_name = read_text(row["prompt_name"], "prompt_name") if "prompt_name" in row else None
        return self.read(_input_of(row, self.chat.has_template), prompt_name)

    def read(self, given: Any, prompt_name: str | None = None, folder: Path | None = None) -> Any:
        """Read a text, token ids, a list of turns, or `{"text": ..., "text_pair": ...}`."""
        prompt = self.settings.prompt_named(prompt_name)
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
        """Read a pair with a cross-encoder's prompt and template. `cut_at` limits it by truncating the document."""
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
        """Read one text or a pair, with no prompt added. `cut_at` limits the tokens by truncating the last text."""
        texts = [require_unicode(self._head(text)) for text in texts]
        typed = len(texts) == 2 and self._spec.embedding.token_types > 1
        tokens = self.chat.tokenizer(*texts, return_token_type_ids=typed, verbose=False)
        if self._cutting and len(tokens["input_ids"]) > (self._cut_at or 0):
            self._announce_cut()
            tokens = self._cutting(*texts, return_token_type_ids=typed)
        ids, types = tokens["input_ids"], tokens.get("token_type_ids")
        if cut_at is not None and (excess := len(ids) - cut_at) > 0:
            last = [index for index, number in enumerate(tokens.sequence_ids()) if number == len(texts) - 1]
            if excess >= len(last):
                raise _nothing_left(cut_at)
            for values in filter(None, (ids, types)):
                del values[last[-excess] : last[-1] + 1]
        return self._checked(Encoded(ids, types))

    def _announce_cut(self) -> None:
        notice_once(f"Texts are cut to {self._cut_at} tokens, as the checkpoint asks.")

    def _checked(self, encoded: Encoded) -> Encoded:
        if not encoded.ids:
            raise RequestError("An input is empty.", "input")
        if len(encoded.ids) > self.max_length:
            raise RequestError(
                f"This model's maximum context length is {self.max_length} tokens, but an input has at least "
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
        """Return a prefix of a long text that is enough to fill the limit, or to show that the text exceeds it."""
        if self._cut_at and self.chat.tokenizer.truncation_side == "left":
            return text
        return head_of(self.chat.tokenizer, text, self._cut_at or self.max_length)


def _nothing_left(cut_at: int) -> RequestError:
    return RequestError(f"A cut at {cut_at} tokens leaves nothing of a document. Shorten the query.", "query")


def _is_ids(items: Sequence[object]) -> bool:
    return all(isinstance(item, Integral) and not isinstance(item, bool) for item in items)


def _is_turns(items: Sequence[object]) -> bool:
    return all(isinstance(item, Mapping) and "text_pair" not in item for item in items)


def scores_pairs(description: Description) -> bool:
    """Return whether the model is a reranker, which gives one score for a query and a document."""
    is_classifier = description.task.name == "sequence-classification"
    return description.is_decoder or (is_classifier and len(description.labels) == 1)


def _input_of(row: Row, has_template: bool) -> Any:
    if row.keys() >= {"label", "reference"}:
        raise DataError("The row's `label` would be kept as `reference`, which it has too. Rename one.")
    has_reply = any(row.keys() >= set(SHAPES[shape]) for shape in ("alpaca", "completion"))
    if row.keys() & SHAPES["chat"] or (has_reply and has_template):
        return read_conversation(row)
    if len(fields := row.keys() & {"text", "prompt"}) > 1:
        raise DataError("This row has both text and prompt. Name the one to read in data.columns, as `text`.")
    if not fields or is_turns(row.get("prompt")):
        if has_prompt(row):
            return read_prompt(row)
        raise DataError(
            f"This row has {listing(row)}. It needs text, prompt, messages or conversations. "
            "data.columns can name another column, as in {text: review}."
        )
    text = read_text(row[fields.pop()], "The text")
    return {"text": text, "text_pair": read_text(row["text_pair"], "text_pair")} if "text_pair" in row else text
