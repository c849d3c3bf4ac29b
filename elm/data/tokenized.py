"""Rows that are token ids already: `input_ids`, with `labels` and masks as transformers and TRL write them."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from elm.data.cells import read_list
from elm.data.chat.template import Chat
from elm.data.notes import note
from elm.data.rows import SHAPES, Row
from elm.data.tokens import Tokens
from elm.errors import DataError

IGNORED = -100
_LOSS_MASKS = ("completion_mask", "assistant_masks")
TOKENIZED_FIELDS = ("input_ids", "labels", "attention_mask", *_LOSS_MASKS)


def read_tokens(row: Row, chat: Chat) -> Tokens:
    """Read a row without its padding. Labels are not shifted, and without labels every token is trained."""
    ids = _read_integers(row, "input_ids")
    labels = _read_integers(row, "labels", len(ids)) if "labels" in row else ids
    trained = labels != IGNORED
    for field in _LOSS_MASKS:
        trained &= _read_mask(row, field, len(ids))
    kept = _unpadded(row, len(ids))
    if np.count_nonzero(trained[kept]) < np.count_nonzero(trained) and "labels" in row:
        note("Some labels stand where attention_mask is 0. They are padding, and are not trained.")
    if len(wrong := np.flatnonzero(trained & kept & (labels != ids))):
        index = wrong[0]
        raise DataError(
            f"labels[{index}] is {labels[index]}, but input_ids[{index}] is {ids[index]}. "
            f"A label must be its own token or {IGNORED}. Do not shift the labels: elm does that."
        )
    return Tokens(_in_vocabulary(ids[kept], "input_ids", chat), trained[kept])


def read_source_and_target(row: Row, chat: Chat) -> tuple[np.ndarray, np.ndarray]:
    """Read a seq2seq row, whose `labels` are the target, padded with -100."""
    if "labels" not in row:
        raise DataError("This row has input_ids but no labels. A seq2seq model reads its target from labels.")
    ids, labels = _read_integers(row, "input_ids"), _read_integers(row, "labels")
    target = labels[: np.count_nonzero(labels != IGNORED)]
    if IGNORED in target:
        raise DataError(f"labels has {IGNORED} before its end. A seq2seq target may only be padded with it.")
    return _in_vocabulary(ids[_unpadded(row, len(ids))], "input_ids", chat), _in_vocabulary(target, "labels", chat)


def _unpadded(row: Row, length: int) -> np.ndarray:
    kept = _read_mask(row, "attention_mask", length)
    if (np.diff(np.flatnonzero(kept)) > 1).any():
        raise DataError("attention_mask has a 0 between tokens. It may only mark padding, at either end.")
    return kept


def _read_mask(row: Row, field: str, length: int) -> np.ndarray:
    if field not in row:
        return np.ones(length, bool)
    mask = _read_integers(row, field, length)
    if len(others := mask[(mask != 0) & (mask != 1)]):
        raise DataError(f"{field} must hold 0 and 1 alone, but holds {others[0]}.")
    return mask == 1


def _read_integers(row: Row, field: str, length: int | None = None) -> np.ndarray:
    items: list[Any] = read_list(row[field], field)
    if not set(map(type, items)) <= ({int, bool} if "mask" in field else {int}):
        items = [_as_integer(item, field) for item in items]
    if length is not None and len(items) != length:
        raise DataError(f"{field} has {len(items):,} entries, but input_ids has {length:,}. They must match.")
    try:
        return np.array(items, np.int64)
    except OverflowError as error:
        raise DataError(f"{field} holds a number that is too large for a token's id.") from error


def _as_integer(item: object, field: str) -> int:
    if isinstance(item, bool) or not isinstance(item, int | float | np.integer | np.floating) or item % 1:
        raise DataError(f"{field} must be one flat list of whole numbers, but holds {item!r:.40}.")
    return int(item)


def _in_vocabulary(ids: np.ndarray, field: str, chat: Chat) -> np.ndarray:
    size = chat.vocab_size or len(chat.tokenizer)
    if len(outside := ids[(ids < 0) | (ids >= size)]):
        raise DataError(
            f"{field} holds {outside[0]}, but the model's ids run from 0 to {size - 1}. "
            "Tokenize the data with this model's tokenizer."
        )
    return ids.astype(np.int32)
