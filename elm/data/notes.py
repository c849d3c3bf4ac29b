"""What reading a row leaves out or changes. Whoever reads rows collects it, and names each thing once with a count."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from elm.console import notice_once

FITTED_INPUT = "tools, arguments and reasoning take the form that the chat template reads"
SHARED_PROMPT = "the chosen reply is kept out of the prompt of its pair"
WHOLE_ANSWER = "an answer that no window held is not trained as unanswerable"
SPECIAL_CASE = "special tokens keep their case"
SINCE_VERSION_3 = (FITTED_INPUT, SHARED_PROMPT, WHOLE_ANSWER, SPECIAL_CASE)
"""The kinds that concern every run of elm 0.1. The others concern only runs whose records have version 1."""


@dataclass
class Notes:
    messages: set[str] = field(default_factory=set)
    kinds: set[str] = field(default_factory=set)
    """What kind of row it is, where a later error must name the first row of that kind."""
    rewrites: set[str] = field(default_factory=set)
    """What was rewritten for the chat template. An exported template has to do the same."""

    def take(self) -> "Notes":
        """What was noted since the last time."""
        taken = Notes(self.messages, self.kinds, self.rewrites)
        self.messages, self.kinds, self.rewrites = set(), set(), set()
        return taken

    def update(self, other: "Notes") -> None:
        self.messages |= other.messages
        self.kinds |= other.kinds
        self.rewrites |= other.rewrites


_NOTES: ContextVar[Notes | None] = ContextVar("notes", default=None)


@contextmanager
def collecting() -> Iterator[Notes]:
    token = _NOTES.set(notes := Notes())
    try:
        yield notes
    finally:
        _NOTES.reset(token)


def is_collecting() -> bool:
    return _NOTES.get() is not None


def note(message: str, *, always: bool = False) -> None:
    """With `always`, it is printed where nobody collects, as in a server. It must then quote nothing of a request."""
    if notes := _NOTES.get():
        notes.messages.add(message)
    elif always:
        notice_once(message)


def note_kind(cause: str) -> None:
    if notes := _NOTES.get():
        notes.kinds.add(cause)


def note_rewrite(kind: str) -> None:
    if notes := _NOTES.get():
        notes.rewrites.add(kind)
