"""Encoders for labelled texts, for sources with their targets, and for prompts that the model answers itself."""

import hashlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from elm.data.chat.parts import read_text
from elm.data.chat.template import Chat
from elm.data.encoders import TEXT_FIELDS, Example, RowEncoder, encode_text, has_ids, is_cut, note_empty_texts
from elm.data.labels import ClassName, class_numbers, read_target, review_labels
from elm.data.rows import (
    PROMPT_FIELDS,
    Row,
    has_prompt,
    is_plain_pair,
    is_turns,
    listing,
    read_conversation,
    read_pair,
    read_prompt,
    require,
    shape_of,
    tools_of,
)
from elm.data.tokenized import read_source_and_target
from elm.data.tokens import Tokens, head_of, require_unicode, tokenize
from elm.errors import DataError


def _encode_labelled(scores: bool, row: Row, chat: Chat, max_length: int) -> Iterator[Example]:
    field = "labels" if "labels" in row and "label" not in row else "label"
    if "tokens" in row and "text" not in row and row.keys() & {"tags", "ner_tags"}:
        raise DataError("This row has tokens with tags. For those, set model.task=token-classification.")
    require(row, [field], "A classifier reads text or messages, with a label")
    label = row[field]
    # Numbers are what a head with one logit learns, whatever they are called.
    is_binary = scores and isinstance(label, ClassName) and len(label.names) == 2
    values: dict[str, Any] = {"label": read_target(label.number if is_binary else label)}
    if shape_of(row) != "text":
        ids = np.array(chat.rendered_ids(read_conversation(row), tools_of(row), max_length), np.int32)
        ids, cut = ids[:max_length], len(ids) > max_length
    elif pair := read_text(row.get("text_pair", ""), "text_pair"):
        ids, values["second_text"], cut = _encode_text_pair(read_text(row["text"], "text"), pair, chat, max_length)
        values["query"] = hashlib.sha256(ascii(row["text"]).encode()).hexdigest()[:16]
    elif (text := read_text(row["text"], "text")).strip():
        ids, cut = encode_text(text, chat, max_length).ids, is_cut(text, chat, max_length)
    else:
        return
    if len(ids):
        yield Example((Tokens(ids, np.ones(len(ids), bool)),), values, cut=cut)


def _encode_text_pair(first: str, second: str, chat: Chat, max_length: int) -> tuple[np.ndarray, int, bool]:
    """The ids, where token type 1 starts in them, and whether the longer text was cut."""
    texts = [require_unicode(head_of(chat.tokenizer, text, max_length)) for text in (first, second)]
    encode = partial(chat.tokenizer, *texts, return_token_type_ids=True, verbose=False)
    encoded = encode()
    if cut := len(encoded["input_ids"]) > max_length:
        encoded = encode(truncation=True, max_length=max_length)
        chat.tokenizer.backend_tokenizer.no_truncation()  # It would be saved with the tokenizer.
    ids = np.array(encoded["input_ids"][:max_length], np.int32)
    return ids, [*encoded["token_type_ids"], 1].index(1), cut


def _encode_translation(row: Row, chat: Chat, max_length: int) -> Iterator[Example]:
    if has_ids(row):
        yield from _encode_tokenized_translation(row, chat, max_length)
        return
    if shape_of(row) == "text" or not is_plain_pair(row):
        raise DataError(f"This row has {listing(row)}. seq2seq reads prompt and completion, or instruction and output.")
    texts = read_pair(row)
    note_empty_texts(*texts)
    source, target = (encode_text(text, chat, max_length) for text in texts)
    if len(source.ids) and len(target.ids):
        cut = any(is_cut(text, chat, max_length) for text in texts)
        yield Example((Tokens(source.ids, ~source.trained), target), cut=cut)


def _encode_tokenized_translation(row: Row, chat: Chat, max_length: int) -> Iterator[Example]:
    whole = read_source_and_target(row, chat)
    source, target = (ids[:max_length] for ids in whole)
    if len(source) and len(target):
        sequences = Tokens(source, np.zeros(len(source), bool)), Tokens(target, np.ones(len(target), bool))
        yield Example(sequences, cut=max(map(len, whole)) > max_length)


def _encode_prompt(room: int, columns: tuple[str, ...], row: Row, chat: Chat, max_length: int) -> Iterator[Example]:
    if not has_prompt(row) and is_turns(row.get("chosen")):
        row["prompt"] = row["chosen"]  # A preference pair's prompt is its turns before the reply.
    if not has_prompt(row):
        raise DataError(
            f"This row has {listing(row)}. grpo reads prompt, messages, conversations or instruction. "
            "Name your column in data.columns, such as {prompt: question}."
        )
    require(row, columns, "trainer.rewards names that column")
    turns = read_prompt(row)
    while turns and turns[-1]["role"] == "assistant":
        turns.pop()
    is_text = len(turns) == 1 and not (is_turns(row.get("prompt")) or row.keys() & {"messages", "conversations"})
    if is_text and not chat.has_template:
        leading, text = chat.leading_ids, turns[0]["content"]
        note_empty_texts(text)
    else:
        leading, text = [], chat.prompt_text(turns, tools_of(row))
    ids = leading + tokenize(chat.tokenizer, head_of(chat.tokenizer, text, max_length))[0].tolist()
    # The rewards are handed every column, and a class as its number, as in TRL.
    row.update({field: class_numbers(value) for field, value in row.items()})
    values = {field: row[field] for field in row} | {"prompt": turns[0]["content"] if is_text else turns}
    if 0 < len(ids) <= max_length - room:
        yield Example((Tokens(np.array(ids, np.int32), np.zeros(len(ids), bool)),), values)


def prompt_encoder(room: int, columns: tuple[str, ...]) -> RowEncoder:
    """Prompts that leave `room` tokens for an answer. Each row has `columns`, and keeps all of its own as values."""
    encode, fields = partial(_encode_prompt, room, columns), (*PROMPT_FIELDS, "completion", *columns)
    return RowEncoder(f"prompts {room} {columns}", encode, fields, reserved=room)


_LABELLED_FIELDS = ("label", "text_pair", *TEXT_FIELDS)
LABELLED = RowEncoder(
    "labelled", partial(_encode_labelled, False), _LABELLED_FIELDS, review=review_labels, truncates=True
)
SCORED = RowEncoder("scored", partial(_encode_labelled, True), _LABELLED_FIELDS, review=review_labels, truncates=True)
TRANSLATIONS = RowEncoder(
    "translations",
    _encode_translation,
    ("prompt", "completion", "instruction", "input", "output", "input_ids", "labels", "attention_mask"),
    imitates=True,
)
