"""Encode prompts that the model answers itself, as in GRPO."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from elm.data.chat.template import Chat
from elm.data.encoders import Example, RowEncoder, note_empty_texts
from elm.data.labels import class_numbers
from elm.data.rows import PROMPT_FIELDS, Row, has_prompt, is_turns, listing, read_prompt, require, tools_of
from elm.data.tokens import Tokens, head_of, tokenize
from elm.errors import DataError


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
    # As in TRL, reward functions get every column, and a class as its number.
    row.update({field: class_numbers(value) for field, value in row.items()})
    values = {field: row[field] for field in row} | {"prompt": turns[0]["content"] if is_text else turns}
    if 0 < len(ids) <= max_length - room:
        yield Example((Tokens(np.array(ids, np.int32), np.zeros(len(ids), bool)),), values)


def prompt_encoder(room: int, columns: tuple[str, ...]) -> RowEncoder:
    """Encode prompts that leave `room` tokens for an answer. Rows must have `columns`, and keep all their values."""
    encode, fields = partial(_encode_prompt, room, columns), (*PROMPT_FIELDS, "completion", *columns)
    return RowEncoder(f"prompts {room} {columns}", encode, fields, reserved=room)
