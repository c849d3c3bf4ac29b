"""Rows that mark their reply as bad, which supervised training would teach like any other."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from elm.data.chat import Chat
from elm.data.encoders import Example, RowEncoder
from elm.data.messages import BOOLEANS
from elm.data.notes import note
from elm.data.rows import Row
from elm.errors import DataError

# TRL's and ms-swift's column, and LLaMA-Factory's.
_COLUMNS = ("label", "kto_tag")


def with_false_labels(encoder: RowEncoder, policy: str) -> RowEncoder:
    """`policy` is `data.on_false_label`."""
    if policy == "train" or not encoder.imitates:
        return encoder
    return replace(encoder, name=f"{encoder.name} {policy} false", encode=partial(_encode, encoder, policy))


def _encode(encoder: RowEncoder, policy: str, row: Row, chat: Chat, max_length: int) -> Iterator[Example]:
    if (column := next((name for name in _COLUMNS if _is_false(row, name)), None)) is None:
        yield from encoder.encode(row, chat, max_length)
    elif policy == "skip":
        for field in list(row):  # They count as read, so that the note below is the only one about this row.
            row.get(field)
        note(f"Rows with {column}: false are left out, as data.on_false_label asks.")
    else:
        raise DataError(
            f"This row has {column}: {row[column]}, which marks a bad reply, and sft would teach it. "
            "Set data.on_false_label=skip to leave such rows out, or use trainer_type kto to learn from them. "
            "If the column means something else, set data.on_false_label=train."
        )


def _is_false(row: Row, column: str) -> bool:
    """Plain text has no reply to judge, and a column that `data.columns` maps to a field is no verdict."""
    is_plain = "text" in row and not row.keys() & {"messages", "conversations", "completion", "output"}
    if is_plain or column in getattr(row, "renamed", {}).values():
        return False
    return BOOLEANS.get(str(dict(row).get(column)).strip().lower()) is False
