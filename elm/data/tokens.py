"""Tokenizing text, with a mask of trained spans or as a stream of any length."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from elm.data.tokenizer import Tokenizer
from elm.errors import DataError

Span = tuple[int, int]

PIECE = 1 << 17
"""Characters of a document that are tokenized at once."""
CONTEXT = 1 << 11
"""Characters seen on each side of a cut between pieces, so that the cut changes no token."""
WORD_END = re.compile(r"(?<=\S)\s")
_CHARACTERS_PER_TOKEN = 6


class Tokens(NamedTuple):
    ids: np.ndarray
    trained: np.ndarray
    """Whether each token is a target."""


def require_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise DataError(f"The text holds an unpaired surrogate, {text[error.start]!r}. Remove it.") from error
    return text


def tokenize(tokenizer: Tokenizer, text: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the ids, and each token's start and end in the text. No special token is added."""
    encoded = tokenizer(
        require_unicode(text),
        add_special_tokens=False,
        return_offsets_mapping=True,
        return_attention_mask=False,
        verbose=False,
    )
    starts, ends = np.array(encoded["offset_mapping"], np.int64).reshape(-1, 2).T
    return np.array(encoded["input_ids"], np.int32), starts, ends


def head_of(tokenizer: Tokenizer, text: str, max_length: int | None) -> str:
    """Return a prefix of the text that has more than `max_length` tokens, or the whole text."""
    if max_length is None:
        return text
    size = _CHARACTERS_PER_TOKEN * max_length + 2 * CONTEXT
    while 2 * size < len(text):
        _, _, ends = tokenize(tokenizer, text[:size])
        if np.count_nonzero(ends <= size - CONTEXT) > max_length:
            return require_unicode(text)[:size]
        size *= 2
    return text


def tokenize_spans(tokenizer: Tokenizer, text: str, spans: Iterable[Span], max_length: int | None = None) -> Tokens:
    """Train each token that holds part of a span.

    A long text is tokenized only to somewhat past `max_length`. Its last token then stands for all the rest.
    """
    head = head_of(tokenizer, text, max_length)
    ids, starts, ends = tokenize(tokenizer, head)
    trained = np.zeros(len(ids), bool)
    for start, end in spans:
        if len(head) < min(end, len(text)):
            trained[-1] = True
        first = int(np.searchsorted(ends, start, "right"))
        # Some tokenizers let a role's token swallow the white space after it.
        if first < len(ids) and starts[first] < start and int(ids[first]) in tokenizer.added_tokens_decoder:
            first += 1
        trained[first : np.searchsorted(starts, end)] = True
    return Tokens(ids, trained)


def tokenize_stream(tokenizer: Tokenizer, pieces: Iterable[str]) -> Iterator[np.ndarray]:
    """Yield the ids of the joined pieces in parts."""
    text, done = "", 0
    for piece in pieces:
        if len(text) >= PIECE:
            ids, starts, _ = tokenize(tokenizer, text)
            last = len(text) - CONTEXT
            cut = max((space.start() for space in WORD_END.finditer(text, last // 2, last)), default=last)
            yield ids[(starts >= done) & (starts < cut)]
            # Going on from a token's start keeps runs, such as digits in threes, in step.
            resume = int(starts[starts <= cut - CONTEXT].max(initial=0)) or cut - CONTEXT
            text, done = text[resume:], cut - resume
        text += piece
    ids, starts, _ = tokenize(tokenizer, text)
    yield ids[starts >= done]


def windows(parts: Iterable[np.ndarray], length: int) -> Iterator[np.ndarray]:
    """Join the parts and cut them into windows of `length`. The last may be shorter."""
    rest = np.empty(0, np.int32)
    for part in parts:
        rest = np.concatenate([rest, part])
        whole = len(rest) - len(rest) % length
        yield from rest[:whole].reshape(-1, length)
        rest = rest[whole:]
    if len(rest):
        yield rest
