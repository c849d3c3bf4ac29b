"""Rows whose answer is generated or judged: parting the prompt from the reply, and writing rows that train."""

import base64
import os
from collections.abc import Mapping
from copy import copy
from pathlib import Path
from typing import Any, NamedTuple

from elm.data.chat.messages import MEDIA_FIELDS, Message, read_text
from elm.data.labels import class_numbers
from elm.data.media import Media
from elm.data.media.image_rows import IMAGE_FIELDS, PLACEHOLDER, image_markers_of
from elm.data.media.markers import MARKER
from elm.data.rows import SHAPES, Row, has_prompt, is_turns, listing, read_prompt, with_own_answer
from elm.data.sources.text import TextFile
from elm.errors import DataError

ANSWER_COLUMNS = ("completion", "finish_reason", "completion_tokens", "completion_logprobs")
"""The columns that generation writes for each answer."""
# Training would read these in place of the new prompt, or add them to it again.
_PROMPT_COLUMNS = ("prompt", "system", "history", *SHAPES["chat"])


class Prompt(NamedTuple):
    turns: list[Message]
    is_text: bool
    """True if the row gave its prompt as one text, with at most a system message before it."""
    reply: Message | None
    """The assistant's turn that ended the row's conversation, which is not part of the prompt."""

    @property
    def plain(self) -> str | None:
        return self.turns[0]["content"] if self.is_text and len(self.turns) == 1 else None

    def with_system(self, system: str | None) -> "Prompt":
        if system is None or self.turns[0]["role"] == "system":
            return self
        return self._replace(turns=[{"role": "system", "content": system}, *self.turns])


def split_prompt(row: Row) -> Prompt:
    """A row with only `text` has that as its prompt."""
    if not has_prompt(row):
        if "text" not in row:
            raise DataError(
                f"This row has {listing(row)}. It needs prompt, messages, conversations, instruction or text. "
                "data.columns can name another column, as in {prompt: question}."
            )
        if isinstance(row["text"], TextFile):
            raise DataError("A text file is one document. Save prompts as JSON Lines or CSV, in a column `prompt`.")
        return Prompt([{"role": "user", "content": read_text(row["text"], "text")}], True, None)
    is_chat = bool(row.keys() & SHAPES["chat"])
    # As in training, turns win over a `prompt` beside them.
    turns = read_prompt({field: value for field, value in row.items() if field != "prompt" or not is_chat})
    reply = turns.pop() if len(turns) > 1 and turns[-1]["role"] == "assistant" else None
    return Prompt(turns, len(turns) <= 2 and not is_chat and not is_turns(row.get("prompt")), reply)


def reward_columns(written: Mapping[str, Any], fields: Row, prompt: Prompt) -> Row:
    """Return the row as GRPO gives it to rewards. A null stays, since a function may take that column."""
    nulls = {name: None for name, value in folded(written).items() if value is None}
    columns = with_own_answer({name: class_numbers(value) for name, value in fields.items()}, prompt.reply)
    return nulls | columns | {"prompt": prompt.turns if prompt.plain is None else prompt.plain}


def portable_prompt(fields: Row, *, reads_images: bool) -> tuple[Prompt, list[str]]:
    """Return the prompt with `<image>` for each image, and the images as absolute paths or `data:` URLs."""
    marked = copy(fields)
    markers = image_markers_of(marked, None) if reads_images else None  # type: ignore[arg-type]  # None is decoded.
    if markers is None or not markers.any:
        return split_prompt(fields), []
    prompt = split_prompt(marked)
    turns = [turn | {"content": MARKER.sub(PLACEHOLDER, turn["content"])} for turn in markers.placed(prompt.turns)]
    return prompt._replace(turns=turns), [_source(image) for image in markers.shown or ()]


def _source(media: Media) -> str:
    if isinstance(media.content, bytes):
        return f"data:application/octet-stream;base64,{base64.b64encode(media.content).decode()}"
    return str(media.content)


def prompt_row(written: Mapping[str, Any], fields: Row, prompt: Prompt, images: list[str]) -> Row:
    """Return the row without its answer, in a form that trains on just this prompt once it gets a `completion`."""
    new: Row = {"prompt": prompt.turns[-1]["content"] if prompt.is_text else prompt.turns}
    if prompt.is_text and len(prompt.turns) > 1:
        new["system"] = prompt.turns[0]["content"]
    new |= {"images": images} if images else {}
    new |= {name: fields[name] for name in ("tools", "chat_template_kwargs") if name in fields}
    replaced = {*_PROMPT_COLUMNS, *ANSWER_COLUMNS, *(IMAGE_FIELDS if images else ())}
    # With `instruction` beside it, the reference in `output` would be what trains.
    if set(SHAPES["alpaca"]) <= folded(written).keys():
        replaced |= {"instruction", "input"}
    return with_columns(written, new, without=replaced)


def with_columns(row: Mapping[str, Any], new: Row, without: set[str] | tuple[str, ...] = ()) -> Row:
    """Add columns. Those that differ only in case go, since training refuses a row with both."""
    dropped = {*new, *without}
    return {name: value for name, value in row.items() if str(name).strip().lower() not in dropped} | new


def folded(row: Mapping[str, Any]) -> Row:
    return {str(name).strip().lower(): value for name, value in row.items()}


def with_absolute_media(written: Mapping[str, Any], fields: Row, folder: Path) -> Row:
    """Make the paths of media absolute, for a row that moves out of `folder`."""
    paths = {name: folder / fields[name] for name in MEDIA_FIELDS if isinstance(fields.get(name), str)}
    # pathlib raises on a `data:` URL, which is too long for a name.
    files = {name: str(path.resolve()) for name, path in paths.items() if os.path.isfile(path)}  # noqa: PTH113
    return with_columns(written, files)
