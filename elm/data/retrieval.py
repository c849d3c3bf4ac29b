"""Rows of an anchor, the text that matches it, and any that do not."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from elm.data.cells import parsed_cell
from elm.data.chat.parts import as_list, is_blank, read_text
from elm.data.chat.template import Chat
from elm.data.encoders import Example, RowEncoder, encode_text, is_cut
from elm.data.rows import Row, require
from elm.errors import DataError

MAX_NEGATIVES = 64


@dataclass(frozen=True)
class TextStyle:
    """What an embedder's checkpoint asks to be done to its texts."""

    query_prompt: str = ""
    document_prompt: str = ""
    lower_case: bool = False
    max_length: int | None = None


def pair_encoder(style: TextStyle) -> RowEncoder:
    return RowEncoder(f"pairs {style}", partial(_encode, style), ("anchor", "positive", "negative"), truncates=True)


def _encode(style: TextStyle, row: Row, chat: Chat, max_length: int) -> Iterator[Example]:
    require(row, ["anchor", "positive"], "An embedder reads anchor and positive, with an optional negative")
    pair = {field: read_text(row[field], field) for field in ("anchor", "positive")}
    if empty := [field for field, text in pair.items() if not text.strip()]:
        raise DataError(f"{empty[0]} is empty.")
    documents = [pair["positive"], *_negatives(row)]
    texts = [style.query_prompt + pair["anchor"], *(style.document_prompt + text for text in documents)]
    texts = [_in_lower_case(text, chat) if style.lower_case else text for text in texts]
    limit = min(max_length, style.max_length or max_length)
    sequences = tuple(encode_text(text, chat, limit) for text in texts)
    cut = any(len(each.ids) == limit and is_cut(text, chat, limit) for text, each in zip(texts, sequences, strict=True))
    yield Example(sequences, cut=cut)


def _in_lower_case(text: str, chat: Chat) -> str:
    """sentence-transformers lowers a text in the tokenizer, which has by then taken out tokens such as `[SEP]`."""
    special = "|".join(map(re.escape, chat.tokenizer.all_special_tokens)) or "(?!)"
    parts = re.split(f"({special})", text)
    return "".join(part if at % 2 else part.lower() for at, part in enumerate(parts))


def _negatives(row: Row) -> list[str]:
    given = row.get("negative")
    parsed = parsed_cell(given)
    # A text may look like a list of numbers, or like an object.
    is_list = isinstance(parsed, list) and all(isinstance(each, str) for each in parsed)
    negatives = [read_text(text, "negative") for text in as_list(parsed if is_list else given) if not is_blank(text)]
    if len(negatives) > MAX_NEGATIVES:
        raise DataError(f"This row has {len(negatives)} negatives, and elm takes {MAX_NEGATIVES}.")
    return negatives
