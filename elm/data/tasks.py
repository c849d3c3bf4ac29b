"""Encoders for labelled texts, for sources with their targets, and for prompts that the model answers itself."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from elm.data.chat import Chat
from elm.data.encoders import SFT, Example, RowEncoder, encode_text
from elm.data.labels import read_label, review_labels
from elm.data.messages import read_text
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
)
from elm.data.tokens import Tokens
from elm.errors import DataError


def _encode_labelled(row: Row, chat: Chat, max_length: int) -> Iterator[Example]:
    require(row, ["label"], "A classifier reads text or messages, with a label")
    label = read_label(row["label"])
    if shape_of(row) == "text":
        if not (text := read_text(row["text"], "text")).strip():
            return
        whole, kept = encode_text(text, chat).ids, encode_text(text, chat, max_length).ids
    else:
        whole = np.array(chat.rendered_ids(read_conversation(row), row.get("tools")), np.int32)
        kept = whole[:max_length]
    if len(kept):
        yield Example((Tokens(kept, np.ones(len(kept), bool)),), {"label": label}, cut=len(whole) > len(kept))


def _encode_translation(row: Row, chat: Chat, max_length: int) -> Iterator[Example]:
    if shape_of(row) == "text" or not is_plain_pair(row):
        raise DataError(f"This row has {listing(row)}. seq2seq reads prompt and completion, or instruction and output.")
    texts = read_pair(row)
    source, target = (encode_text(text, chat, max_length) for text in texts)
    if len(source.ids) and len(target.ids):
        cut = any(len(encode_text(text, chat).ids) > max_length for text in texts)
        yield Example((Tokens(source.ids, ~source.trained), target), cut=cut)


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
        ids = chat.leading_ids + chat.tokenizer.encode(turns[0]["content"], add_special_tokens=False, verbose=False)
    else:
        ids = chat.prompt_ids(turns, row.get("tools"))
    if 0 < len(ids) <= max_length - room:
        values = {**row, "prompt": turns[0]["content"] if is_text else turns}
        yield Example((Tokens(np.array(ids, np.int32), np.zeros(len(ids), bool)),), values)


def prompt_encoder(room: int, columns: tuple[str, ...]) -> RowEncoder:
    """Prompts that leave `room` tokens for an answer. Each row has `columns`, and keeps all of its own as values."""
    return RowEncoder(
        f"prompts {room} {columns}", partial(_encode_prompt, room, columns), (*PROMPT_FIELDS, "completion", *columns)
    )


LABELLED = RowEncoder("labelled", _encode_labelled, ("label", *SFT.fields), review=review_labels)
TRANSLATIONS = RowEncoder(
    "translations", _encode_translation, ("prompt", "completion", "instruction", "input", "output")
)
