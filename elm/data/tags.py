"""Rows of words with a tag each, and the entities that the tags mark."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from elm.data.cells import read_list
from elm.data.chat.template import Chat
from elm.data.encoders import Example, RowEncoder
from elm.data.labels import read_label
from elm.data.notes import note
from elm.data.passages import Passage
from elm.data.rows import Row, require
from elm.data.tokens import Span, Tokens
from elm.errors import DataError

OUTSIDE = "O"


class Tag(NamedTuple):
    kind: str | None
    """The entity's type, or None outside any."""
    open: bool
    """Whether the next word may continue its entity."""
    follows: bool
    """Whether it may continue the entity of the word before."""


def parse_tag(tag: str) -> Tag:
    """IOB, IOBES and BILOU. A tag without a prefix is read as if it had `I-`."""
    if tag == OUTSIDE:
        return Tag(None, False, False)
    prefix, kind = (tag[0], tag[2:]) if tag[0] in "BIESLU" and tag[1:2] in ("-", "") else ("I", tag)
    return Tag(kind, prefix in "BI", prefix in "IEL")


def entities_of(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """Each one's type, first word and last word. As in CoNLL's scoring, `I-` may begin an entity."""
    entities: list[tuple[str, int, int]] = []
    before = parse_tag(OUTSIDE)
    for at, tag in enumerate(map(parse_tag, tags)):
        if tag.kind is not None:
            continues = before.open and tag.follows and before.kind == tag.kind
            entities.append((tag.kind, entities.pop()[1] if continues else at, at))
        before = tag
    return entities


def read_words(tokens: Any) -> list[str]:
    words = read_list(tokens, "tokens")
    if wrong := [word for word in words if not isinstance(word, str)]:
        raise DataError(f"tokens must be words, and holds {wrong[0]!r:.40}.")
    return words


def joined(words: Sequence[str]) -> tuple[str, list[Span]]:
    """The words as one text, so that each is tokenized as it is in running text, and their places in it."""
    starts = accumulate((len(word) + 1 for word in words), initial=0)
    return " ".join(words), [(start, start + len(word)) for start, word in zip(starts, words, strict=False)]


def _encode(keep_rows: bool, row: Row, chat: Chat, max_length: int) -> Iterator[Example]:
    """A word's first token bears its tag. A long row takes several windows."""
    field = "ner_tags" if "ner_tags" in row and "tags" not in row else "tags"
    require(row, ["tokens", field], "Token classification reads tokens, with tags")
    words, tags = read_words(row["tokens"]), [read_label(tag, "A tag") for tag in read_list(row[field], field)]
    if len(words) != len(tags):
        raise DataError(f"This row has {len(words)} tokens and {len(tags)} tags. Each token needs one.")
    if "-100" in tags:
        raise DataError("A tag is -100. Give whole words with a tag each: elm aligns them with the model's tokens.")
    text, spans = joined(words)
    if not text.strip():
        return
    passage = Passage.of(chat.tokenizer, text)
    pieces = (passage.tokens_of(start, end) if start < end else () for start, end in spans)
    tag_at = {tokens[0]: tag for tokens, tag in zip(pieces, tags, strict=True) if tokens}
    if len(tag_at) < len(tags):
        note("A word has no token of its own, so its tag is not trained.")
    kept = {"row": {"tokens": words, "tags": tags}} if keep_rows else {}
    for window in passage.windows(max_length, overlap=0):
        if tagged := [at for at in window if at in tag_at]:
            ids = np.array(passage.framed(window)[0], np.int32)
            places = [passage.lead + at - window.start for at in tagged]
            values = {"places": places, "tags": [tag_at[at] for at in tagged]}
            yield Example((Tokens(ids, np.isin(np.arange(len(ids)), places)),), values | kept)
            kept = {}


_FIELDS = ("tokens", "tags")
TAGGED = RowEncoder("tagged", partial(_encode, False), _FIELDS, splits=True)
TAGGED_ROWS = RowEncoder("tagged rows", partial(_encode, True), _FIELDS, splits=True)
"""The same examples. The first of each row also holds that `row`, for scoring."""
