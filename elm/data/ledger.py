"""Encoding a source's rows, with an account of all that they hold: it is used, named with a count, or refused."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from elm.data.chat import Chat
from elm.data.encoders import Example, RowEncoder
from elm.data.labels import ClassName
from elm.data.notes import Notes, note_rereading
from elm.data.parts import from_json, is_blank
from elm.data.rows import TrackedRow, name_fields, note_unused, refuse_media
from elm.data.sources import Source
from elm.errors import DataError

MAX_NOTES = 50
_FURTHER_NOTES = f"More was left out than these {MAX_NOTES} notes name."


@dataclass
class Ledger:
    """What is known of a source beside its tokens. JSON can hold it."""

    rows: int = 0
    dropped: int = 0
    """The rows that gave no example."""
    notes: dict[str, int] = field(default_factory=dict)
    """For each note, how many rows it is about."""
    rereadings: dict[str, str] = field(default_factory=dict)
    """For each of `Notes.rereadings`, the first row."""
    spelled: list[str] = field(default_factory=list)
    class_names: list[str] = field(default_factory=list)
    """Of a `ClassLabel` column that holds the labels, in its order."""
    largest_id: int = -1
    largest_id_place: str = ""
    media_digest: str = ""
    """Of the content of all images and sounds."""

    def encode(
        self, source: Source, chat: Chat, encoder: RowEncoder, max_length: int, notes: Notes
    ) -> Iterator[Example]:
        """`notes` is what the caller is `collecting`."""
        for place, given in source.rows():
            kept = False
            try:
                row = name_fields(given, source.columns)
                row.folder = getattr(place, "folder", row.folder)
                refuse_media(row, encoder.media_fields, has_columns=bool(source.columns))
                for example in encoder.encode(row, _chat_for(row, chat), max_length):
                    kept = True
                    self._count_ids(example, place, chat.images.form.image_id if chat.images and example.media else -1)
                    yield example
                note_unused(row)
                self._note_class_names(row, encoder)
            except DataError as error:
                raise DataError(str(error) if str(error).startswith(place) else f"{place}: {error}") from error
            self.rows += 1
            self.dropped += not kept
            self._count_notes(notes, place)

    def _note_class_names(self, row: TrackedRow, encoder: RowEncoder) -> None:
        for name, value in row.items():
            if isinstance(value, ClassName) and name in row.read and name not in encoder.scalars:
                if value != str(value.number):
                    note_rereading("a ClassLabel column gives its names in place of numbers")
                if name == "label" and not self.class_names:
                    self.class_names = list(value.names)

    def _count_ids(self, example: Example, place: str, image_id: int) -> None:
        """An image's token is never looked up, and may lie beyond the table."""
        largest = max((int(ids.max(initial=-1, where=ids != image_id)) for ids, _ in example.sequences), default=-1)
        if largest > self.largest_id:
            self.largest_id, self.largest_id_place = largest, place

    def _count_notes(self, notes: Notes, place: str) -> None:
        messages: set[str] = set()
        for message in sorted(notes.messages):
            is_listed = message in self.notes or len(self.notes) + len(messages) < MAX_NOTES
            messages.add(message if is_listed else _FURTHER_NOTES)
        for message in sorted(messages):
            self.notes[message] = self.notes.get(message, 0) + 1
        for cause in sorted(notes.rereadings):
            self.rereadings.setdefault(cause, place)
        self.spelled = sorted({*self.spelled, *notes.spelled})
        notes.clear()


def _chat_for(row: TrackedRow, chat: Chat) -> Chat:
    """A row may have template variables of its own, as in TRL."""
    if not chat.has_template or is_blank(given := row.get("chat_template_kwargs")):
        return chat
    variables: Any = from_json(given, "chat_template_kwargs")
    if not isinstance(variables, Mapping):
        raise DataError(f"chat_template_kwargs must be an object, and is {variables!r:.60}.")
    if any(chat.template_kwargs.get(name) != value for name, value in variables.items()):
        note_rereading("a row's chat_template_kwargs are applied")
    return chat.with_variables(variables)
