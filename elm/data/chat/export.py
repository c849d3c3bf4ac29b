"""A tokenizer for other programs. Its chat template writes by itself what elm wrote for it in training."""

from collections.abc import Collection
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from elm.data.chat.messages import Message, Tool
from elm.data.chat.rewrites import PROBE, TOOLS, TRAITS
from elm.data.chat.template import Chat
from elm.data.notes import collecting
from elm.data.tokenizer import Tokenizer, read_tokenizer
from elm.errors import CheckpointError, DataError

SPELLINGS = ("reasoning", "call_ids", "tools", "system", "input")
"""In the order in which they are applied."""
OPENING = "{#- With the lines down to the end mark, this template writes what elm trained the model on. #}\n"
END_MARK = "{#- The end of elm's lines. #}\n"
_TRAITS = ("writes_tools", "writes_calls", "writes_results", "writes_system", "drops_text_of_calls", "reasoning_field")
_TEXT = " It's 12,345.6 °C,\tcafé 雪 🙂\n\n  x_y();"


class Sample(NamedTuple):
    messages: list[Message]
    tools: list[Tool] | None
    ids: list[int]
    """As training encodes it."""


@dataclass(frozen=True)
class PortableTokenizer:
    tokenizer: Tokenizer
    chat: Chat | None = None
    """What encoded the training data."""
    rewrites: Collection[str] = ()

    @classmethod
    def of(cls, chat: Chat, rewrites: Collection[str] = ()) -> "PortableTokenizer":
        """`rewrites` names the rewritings that the training data needed. Without any, the template stays as it is."""
        if not chat.has_template:
            return cls(chat.tokenizer)
        tokenizer, lines = chat.tokenizer, _added_lines(chat, rewrites)
        if lines:
            tokenizer, own = copy(tokenizer), tokenizer.chat_template
            is_named = isinstance(own, dict)
            tokenizer.chat_template = {name: lines + text for name, text in own.items()} if is_named else lines + own
        return cls(tokenizer, chat, rewrites)

    @property
    def samples(self) -> tuple[Sample, ...]:
        """Encoded anew each time, since some templates write the date."""
        return () if self.chat is None else _samples(self.chat, self.rewrites)

    def check_saved(self, folder: Path) -> None:
        """What transformers loads from the folder must give the ids that were trained."""
        samples = self.samples
        try:
            saved = read_tokenizer(folder)
            same_text = saved.encode(_TEXT, verbose=False) == self.tokenizer.encode(_TEXT, verbose=False)
            same_chats = all(
                saved.apply_chat_template(messages, tools=tools, return_dict=False) == ids
                for messages, tools, ids in samples
            )
        except Exception as error:  # Neither the tokenizers library nor a template has a class for its faults.
            raise CheckpointError(
                f"transformers cannot use the tokenizer that the export would have: {error}"
            ) from error
        if not (same_text and same_chats):
            raise CheckpointError(
                f"Beside this model's config, transformers gives {'a conversation' if same_text else 'a text'} other "
                "token ids than elm trains on, so the export would be wrong. Check model.tokenizer and "
                "model.chat_template."
            )


def rewrites_in(template: str) -> list[str]:
    """The rewritings among the lines that elm added to a template."""
    added = template.partition(END_MARK)[0] if template.startswith(OPENING) else ""
    return [kind for kind in SPELLINGS if _lines_of(kind) in added]


def _added_lines(chat: Chat, rewrites: Collection[str]) -> str:
    lines = "".join(
        f"{{%- set {name} = {_literal(value)} if {name} is undefined or {name} is none else {name} %}}\n"
        for name, value in chat.template_kwargs.items()
        if name.isidentifier()
    )
    if kinds := [kind for kind in SPELLINGS if kind in rewrites]:
        traits = {name: getattr(chat.spelling, name) for name in _TRAITS}
        traits |= {name: getattr(chat.template_input, name) for name in TRAITS if "input" in kinds}
        lines += f"{{%- set elm = {_literal(traits)} %}}\n" + "".join(map(_lines_of, kinds))
    return OPENING + lines + END_MARK if lines else ""


def _lines_of(kind: str) -> str:
    return (Path(__file__).parent / "templates" / "spelling" / f"{kind}.jinja").read_text(encoding="utf-8")


def _literal(value: Any) -> str:
    """In Jinja's spelling, which llama.cpp reads too."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return str(value).lower() if value is None or isinstance(value, bool) else repr(value)


def _samples(chat: Chat, rewrites: Collection[str]) -> tuple[Sample, ...]:
    """Conversations that need no other rewriting than `rewrites`, and that the template takes."""

    def turn(role: str, content: str, **fields: Any) -> Message:
        return {"role": role, "content": content, **fields}

    system, question, answer = turn("system", "Be brief."), turn("user", _TEXT), turn("assistant", "Yes, 雪.")
    function = {"name": PROBE, "arguments": {"key": "é", "count": [1, None]}}
    call = turn("assistant", "", tool_calls=[{"id": "call_0123456789", "type": "function", "function": function}])
    result = turn("tool", "42", tool_call_id="call_0123456789")
    conversations: list[tuple[list[Message], Any]] = [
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
