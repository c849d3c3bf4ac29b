"""Notes on what reading a row left out or changed. The reader collects them, and logs each once with a row count."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from elm.console import notice_once


@dataclass
class Notes:
    messages: set[str] = field(default_factory=set)
    kinds: set[str] = field(default_factory=set)
    """The row's kinds, for errors that must name the first row of a kind."""
    rewrites: set[str] = field(default_factory=set)
    """The chat template rewrites that the row needed. An exported template must apply the same ones."""

    def take(self) -> "Notes":
        """Return what has been noted since the last call, and clear it."""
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
    """With `always`, the message is printed if nobody collects, as in a server, so it must not quote a request."""
    if notes := _NOTES.get():
        notes.messages.add(message)
    elif always:
        notice_once(message)


def note_kind(kind: str) -> None:
    if notes := _NOTES.get():
        notes.kinds.add(kind)


def note_rewrite(kind: str) -> None:
    if notes := _NOTES.get():
        notes.rewrites.add(kind)
