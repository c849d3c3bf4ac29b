"""Where each turn's text and reasoning stand in a rendered conversation, and what the template left out.

Templates rewrite earlier turns, so the rendering of a prefix is no guide, and a reply's text may also occur in a
prompt. The whole conversation is therefore rendered a second time, with a mark at the end of each text.
"""

import re
from dataclasses import dataclass

from elm.data.messages import REASONING_FIELDS, Message, Tool, reasoning_fields
from elm.data.notes import is_collecting, note
from elm.data.parts import is_blank
from elm.data.pictures import MARKER
from elm.data.spelling import Render
from elm.errors import DataError

TEXT, THINK_TEXT = "content", "think"
# Unicode reserves these two noncharacters for a program's own use.
MARK = re.compile("\ufdd0([a-z_]+[0-9]+)\ufdd1")
_LAST_IMAGES = re.compile(rf"({MARKER.pattern}\s*)+$")
_THINK_END = "</think>"
_STRUCTURE = {"role", "content", "tool_calls", "tool_call_id", "weight"}


@dataclass(frozen=True)
class Marked:
    text: str
    """The rendering, without marks."""
    marks: list[dict[str, int]]
    """For each turn, where each of its texts ends. Blank ones get no mark, since templates test for them."""
    messages: list[Message]
    """With their marks."""


def render_marked(render: Render, messages: list[Message], tools: list[Tool] | None) -> Marked:
    """Refuse a conversation that loses a turn's text, and note whatever else it loses."""
    text = render(messages, tools)
    marked = [_mark(message, index) for index, message in enumerate(messages)]
    parts = MARK.split(render(marked, tools))
    if "".join(parts[::2]) != text:
        raise DataError("The chat template rewrites this conversation so that its replies cannot be found.")
    positions, position = {}, 0
    for part, name in zip(parts[::2], parts[1::2], strict=False):
        position += len(part)
        positions[name] = position
    kinds = (TEXT, THINK_TEXT, *REASONING_FIELDS)
    marks = [
        {kind: positions[f"{kind}{at}"] for kind in kinds if f"{kind}{at}" in positions} for at in range(len(marked))
    ]
    for index, message in enumerate(messages):
        _check_turn(message, marks[index], index, text)
    if is_collecting():
        _note_unwritten_fields(render, messages, tools, text)
    return Marked(text, marks, marked)


def split_think_text(message: Message) -> tuple[str, str]:
    """The reasoning that a reply's own text begins with, and the rest."""
    if message["role"] != "assistant":
        return "", MARKER.sub("", message["content"])
    thought, _, answer = message["content"].rpartition(_THINK_END)
    return thought.strip().removeprefix("<think>").strip(), answer


def _check_turn(message: Message, marks: dict[str, int], index: int, text: str) -> None:
    thought, said = split_think_text(message)
    if said.strip() and TEXT not in marks:
        raise DataError(
            f"The chat template leaves out the text of turn {index + 1} ({message['role']}). "
            "Remove that text, or set model.chat_template to another."
        )
    # Many templates write a tool's result as a JSON string.
    pieces = MARKER.split(message["content"])[::2] if MARKER.search(message["content"]) else [said]
    if message["role"] != "tool" and any(piece.strip() not in text for piece in pieces):
        note(f"The chat template changes the text of some {message['role']} turns, or leaves part of it out.")
    fields = reasoning_fields(message)
    if (thought and THINK_TEXT not in marks) or (fields and not marks.keys() & fields):
        note(
            "The chat template leaves out the reasoning of some replies. Most keep only that of the last round, "
            "and some need model.chat_template_kwargs to switch thinking on."
        )


def _note_unwritten_fields(render: Render, messages: list[Message], tools: list[Tool] | None, text: str) -> None:
    """A field is unused if the rendering is the same without it."""
    keys = {key for message in messages for key in _other_fields(message)}
    for key in keys:
        without = [{name: value for name, value in message.items() if name != key} for message in messages]
        try:
            is_unused = render(without, tools) == text
        except DataError:
            continue
        if is_unused:
            note(f"The chat template does not write the field {key!r:.40} of a turn.")


def _other_fields(message: Message) -> list[str]:
    # A result's name repeats that of its call.
    known = _STRUCTURE | {*reasoning_fields(message)} | ({"name"} if message["role"] == "tool" else set())
    return [key for key, value in message.items() if key not in known and not is_blank(value)]


def _mark(message: Message, index: int) -> Message:
    def insert(text: str, end: int, kind: str) -> str:
        end = len(text[:end].rstrip())
        return f"{text[:end]}\ufdd0{kind}{index}\ufdd1{text[end:]}"

    content = message["content"]
    thought, said = split_think_text(message)
    if said.strip():
        # Qwen3 tells a tool's result from a question by this ending, so the mark goes before it.
        ending = "" if message["role"] == "assistant" else "</tool_response>"
        # After a last image it would be a part of its own.
        content = insert(content, len(_LAST_IMAGES.sub("", content.rstrip()).removesuffix(ending)), TEXT)
    if thought:
        content = insert(content, content.rindex(_THINK_END), THINK_TEXT)
    fields = {key: insert(message[key], len(message[key]), key) for key in reasoning_fields(message)}
    return {**message, "content": content, **fields}
