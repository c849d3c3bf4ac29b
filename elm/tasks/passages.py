"""What the tasks that find spans share: a text whose tokens are mapped to its characters, cut into windows."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from elm.data import Batches
from elm.data.tokenizer import Tokenizer
from elm.data.tokens import Span, require_unicode
from elm.errors import DataError
from elm.tasks.base import values_of
from elm.tasks.inputs import Encoded, InputReader
from elm.tasks.packing import PackedPredictor

MAX_CHARACTERS = 1_000_000
OVERLAP = 128
"""The number of tokens that a window shares with the previous one, up to half a window."""


@dataclass(frozen=True)
class Passage:
    text: str
    ids: list[int]
    """All tokens, including the question's, if there is one, and the special tokens."""
    types: list[int]
    lead: int
    """The number of tokens before the text's first."""
    starts: np.ndarray
    ends: np.ndarray
    """With `starts`, the character offsets of each of the text's tokens."""
    word_ids: list[int]

    @classmethod
    def of(cls, tokenizer: Tokenizer, text: str, question: str | None = None) -> Self:
        texts = [text] if question is None else [question, text]
        if (size := sum(map(len, texts))) > MAX_CHARACTERS:
            raise DataError(f"The text has {size:,} characters, but elm reads {MAX_CHARACTERS:,}. Split it.")
        options = {"return_offsets_mapping": True, "return_token_type_ids": True, "verbose": False}
        encoded = tokenizer(*map(require_unicode, texts), **options)
        indices = [index for index, number in enumerate(encoded.sequence_ids()) if number == len(texts) - 1]
        if not indices or not text.strip():
            raise DataError(f"The {'text' if question is None else 'context'} is empty.")
        inside = slice(indices[0], indices[-1] + 1)
        starts, ends = np.array(encoded["offset_mapping"][inside]).T
        word_ids = encoded.word_ids()[inside]
        return cls(text, encoded["input_ids"], encoded["token_type_ids"], indices[0], starts, ends, word_ids)

    def windows(self, max_length: int, overlap: int = OVERLAP) -> list[range]:
        """Return overlapping ranges of the text's tokens, each of which fits `max_length` once it is framed."""
        count = len(self.starts)
        frame = len(self.ids) - count
        if (room := max_length - frame) < min(count, max_length // 4 + 1):
            raise DataError(
                f"The question and the special tokens take {frame} of {max_length} tokens, which leaves too few for "
                "the text. Shorten the question."
            )
        overlap = min(overlap, room // 2)
        return [range(start, min(start + room, count)) for start in range(0, max(count - overlap, 1), room - overlap)]

    def framed(self, window: range) -> tuple[list[int], list[int]]:
        """Return the ids and the token types of a window, with the question and the special tokens around it."""
        inside, after = slice(self.lead + window.start, self.lead + window.stop), self.lead + len(self.starts)
        ids, types = (values[: self.lead] + values[inside] + values[after:] for values in (self.ids, self.types))
        return ids, types

    def tokens_of(self, start: int, end: int) -> range:
        """Return the tokens that hold any of these characters."""
        return range(int(np.searchsorted(self.ends, start, "right")), int(np.searchsorted(self.starts, end)))

    def characters_of(self, first: int, last: int) -> tuple[int, int]:
        """Return the character span from one token to another, without the spaces that tokens may include."""
        start, end = int(self.starts[first]), int(self.ends[last])
        piece = self.text[start:end]
        start += len(piece) - len(piece.lstrip())
        return start, start + len(piece.strip())


@dataclass(frozen=True)
class Windowed:
    passage: Passage
    windows: list[range]
    words: list[Span] | None = None
    """The words' character spans, if the caller has split the text into words."""
    abstains: bool = True
    """Whether a question may get no answer."""

    @property
    def ids(self) -> list[int]:
        return self.passage.ids


class WindowReader(InputReader):
    """Reads a text of any length as overlapping windows."""

    def is_one_input(self, items: Sequence[Any]) -> bool:
        return False

    def read(self, given: Any, prompt_name: str | None = None, folder: Path | None = None) -> Windowed:
        self.settings.prompt_named(prompt_name)  # It refuses any name.
        windowed = self.windowed(given)
        self._require_known(windowed.ids)
        return windowed

    def windowed(self, given: Any) -> Windowed:
        raise NotImplementedError


class WindowPredictor(PackedPredictor):
    by_token = True

    def _by_window(self, inputs: Sequence[Windowed]) -> list[tuple[Windowed, list[np.ndarray]]]:
        """Return each input with the logits of its windows."""
        typed = self.model.description.spec.embedding.token_types > 1
        framed = (text.passage.framed(window) for text in inputs for window in text.windows)
        logits = iter(self._outputs([Encoded(ids, types if typed else None) for ids, types in framed]))
        return [(text, [next(logits) for _ in text.windows]) for text in inputs]


def whole_rows_of(batches: Batches) -> list[dict[str, Any]]:
    if not (rows := [values["row"] for values in values_of(batches) if "row" in values]):
        raise DataError("data.eval holds out only later windows of long rows. Name a file, or a larger fraction.")
    return rows


def softmax(logits: np.ndarray, axis: int) -> np.ndarray:
    return np.exp(logits - np.logaddexp.reduce(logits, axis=axis, keepdims=True))
