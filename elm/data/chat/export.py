"""The tokenizer for an export. Its chat template applies the rewrites that elm applied in training."""

from collections.abc import Collection
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from elm.data.chat.messages import Message, Tool
from elm.data.chat.rewrites import PROBE, TOOLS, TRAITS
from elm.data.chat.template import Chat
from elm.data.notes import collecting
from elm.data.tokenizer import Tokenizer, read_tokenizer
from elm.errors import CheckpointError, DataError

REWRITES = ("reasoning", "call_ids", "tools", "system", "input")
"""The rewrites, in the order in which they are applied. Stored runs record these names."""
OPENING = "{#- With the lines down to the end mark, this template writes what elm trained the model on. #}\n"
END_MARK = "{#- The end of elm's lines. #}\n"
_TRAITS = ("writes_tools", "writes_calls", "writes_results", "writes_system", "drops_text_of_calls", "reasoning_field")
_TEXT = " It's 12,345.6 °C,\tcafé 雪 🙂\n\n  x_y();"


class Sample(NamedTuple):
    messages: list[Message]
    tools: list[Tool] | None
    ids: list[int]
    """The ids that training gives the conversation."""


@dataclass(frozen=True)
class PortableTokenizer:
    tokenizer: Tokenizer
    chat: Chat | None = None
    """The `Chat` that encoded the training data."""
    rewrites: Collection[str] = ()

    @classmethod
    def of(cls, chat: Chat, rewrites: Collection[str] = ()) -> "PortableTokenizer":
        """Prepend the `rewrites` that the training data needed to the template."""
        if not chat.has_template:
            return cls(chat.tokenizer)
        tokenizer, lines = chat.tokenizer, _added_lines(chat, rewrites)
        if lines:
            tokenizer, template = copy(tokenizer), tokenizer.chat_template
            if isinstance(template, dict):
                tokenizer.chat_template = {name: lines + text for name, text in template.items()}
            else:
                tokenizer.chat_template = lines + template
        return cls(tokenizer, chat, rewrites)

    @property
    def samples(self) -> tuple[Sample, ...]:
        """Sample conversations. They are encoded on each use, since some templates write the date."""
        return () if self.chat is None else _samples(self.chat, self.rewrites)

    def check_saved(self, folder: Path) -> None:
        """Check that the tokenizer which transformers loads from `folder` gives the ids of training."""
        samples = self.samples
        try:
            saved = read_tokenizer(folder)
            same_text = saved.encode(_TEXT, verbose=False) == self.tokenizer.encode(_TEXT, verbose=False)
            same_chats = all(
                saved.apply_chat_template(messages, tools=tools, return_dict=False) == ids
                for messages, tools, ids in samples
            )
        except Exception as error:  # Neither the tokenizers library nor a template has an exception class.
            raise CheckpointError(f"transformers cannot use the exported tokenizer: {error}") from error
        if not (same_text and same_chats):
            raise CheckpointError(
                f"Beside this model's config, transformers gives {'a conversation' if same_text else 'a text'} other "
                "token ids than elm trains on, so the export would be wrong. Check model.tokenizer and "
                "model.chat_template."
            )


def rewrites_in(template: str) -> list[str]:
    """Return the rewrites that an export added to `template`. Each is known by its first line, which never changes."""
    added = template.partition(END_MARK)[0] if template.startswith(OPENING) else ""
    return [kind for kind in REWRITES if _lines_of(kind).partition("\n")[0] in added]


def _added_lines(chat: Chat, rewrites: Collection[str]) -> str:
    lines = "".join(
        f"{{%- set {name} = {_literal(value)} if {name} is undefined or {name} is none else {name} %}}\n"
        for name, value in chat.template_kwargs.items()
        if name.isidentifier()
    )
    if kinds := [kind for kind in REWRITES if kind in rewrites]:
        traits = {name: getattr(chat.rewriter, name) for name in _TRAITS}
        traits |= {name: getattr(chat.template_input, name) for name in TRAITS if "input" in kinds}
        lines += f"{{%- set elm = {_literal(traits)} %}}\n" + "".join(map(_lines_of, kinds))
    return OPENING + lines + END_MARK if lines else ""


def _lines_of(kind: str) -> str:
    return (Path(__file__).parent / "templates" / "rewrites" / f"{kind}.jinja").read_text(encoding="utf-8")


def _literal(value: object) -> str:
    """Write a value as a Jinja literal that llama.cpp reads too."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return str(value).lower() if value is None or isinstance(value, bool) else repr(value)


def _samples(chat: Chat, rewrites: Collection[str]) -> tuple[Sample, ...]:
    """Return sample conversations that the template accepts and that need only `rewrites`."""

    def turn(role: str, content: str, **fields: object) -> Message:
        return {"role": role, "content": content, **fields}

    system, question, answer = turn("system", "Be brief."), turn("user", _TEXT), turn("assistant", "Yes, 雪.")
    function = {"name": PROBE, "arguments": {"key": "é", "count": [1, None]}}
    call = turn("assistant", "", tool_calls=[{"id": "call_0123456789", "type": "function", "function": function}])
    result = turn("tool", "42", tool_call_id="call_0123456789")
    conversations: list[tuple[list[Message], list[Tool] | None]] = [
        ([question, answer, turn("user", "Again?"), answer], None),
        ([system, question, answer], None),
        ([question, {**answer, "reasoning_content": "It is cold."}], None),
        ([question, call, result, answer], TOOLS),
        ([system, question, call, result, answer], TOOLS),
    ]
    samples = []
    for messages, tools in conversations:
        with collecting() as notes, suppress(DataError):
            ids = chat.rendered_ids(messages, tools)
            if notes.rewrites <= {*rewrites}:
                samples.append(Sample(chat.for_template(messages), tools, ids))
    return tuple(samples)
