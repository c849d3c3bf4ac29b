"""One row into its examples and the facts that the stats keeps. It needs no other row, so any process can do it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from elm.data.chat.parts import from_json, is_blank
from elm.data.chat.template import Chat
from elm.data.encoders import Example, RowEncoder
from elm.data.labels import ClassName
from elm.data.notes import Notes, note_kind
from elm.data.prompt_style import PromptStyle
from elm.data.rows import TrackedRow, name_fields, note_unused, refuse_media
from elm.errors import DataError


@dataclass
class Facts:
    notes: Notes
    kept: bool = False
    largest_id: int = -1
    length: int = 0
    """The `max_length` that its examples need, unless the row is `in_windows`."""
    in_windows: bool = False
    class_names: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class EncodingJob:
    chat: Chat
    encoder: RowEncoder
    max_length: int
    columns: Mapping[str, str]
    style: PromptStyle
    window: int | None = None
    """In place of `max_length`, for rows that the encoder splits."""

    def examples(self, place: str, given: Any, facts: Facts, notes: Notes) -> Iterator[Example]:
        """`facts` are complete after the last one. `notes` is what the caller is `collecting`."""
        try:
            row = name_fields(given, self.columns)
            row.folder = getattr(place, "folder", row.folder)
            refuse_media(row, self.encoder.media_fields, has_columns=bool(self.columns))
            chat = self.chat.without_template if self.style.skips_template(row) else self.chat
            self.style.write_prompt(row)
            splits = self.encoder.splits
            facts.in_windows = splits(row) if callable(splits) else splits
            max_length = self.window if self.window and facts.in_windows else self.max_length
            for example in self.encoder.encode(row, _chat_for(row, chat), max_length):
                facts.kept = True
                facts.length = max(facts.length, *(len(ids) + self.encoder.reserved for ids, _ in example.sequences))
                facts.largest_id = max(facts.largest_id, self._largest_id(example))
                yield example
            note_unused(row)
            facts.class_names = self._class_names(row)
        except DataError as error:
            raise DataError(str(error) if str(error).startswith(place) else f"{place}: {error}") from error
        facts.notes.update(notes.take())

    def _class_names(self, row: TrackedRow) -> list[str]:
        names: list[str] = []
        for name, value in row.items():
            if isinstance(value, ClassName) and name in row.read and name not in self.encoder.scalars:
                if value != str(value.number):
                    note_kind("a ClassLabel column gives its names in place of numbers")
                if name == "label":
                    names = list(value.names)
        return names

    def _largest_id(self, example: Example) -> int:
        """An image's token is never looked up, and may lie beyond the table."""
        image_id = self.chat.images.form.image_id if self.chat.images and example.media else -1
        return max((int(ids.max(initial=-1, where=ids != image_id)) for ids, _ in example.sequences), default=-1)


def _chat_for(row: TrackedRow, chat: Chat) -> Chat:
    """A row may have template variables of its own, as in TRL."""
    if not chat.has_template or is_blank(given := row.get("chat_template_kwargs")):
        return chat
    variables: Any = from_json(given, "chat_template_kwargs")
    if not isinstance(variables, Mapping):
        raise DataError(f"chat_template_kwargs must be an object, and is {variables!r:.60}.")
    if any(chat.template_kwargs.get(name) != value for name, value in variables.items()):
        note_kind("a row's chat_template_kwargs are applied")
    return chat.with_variables(variables)


MAX_NOTES = 50
_FURTHER_NOTES = f"More was left out than these {MAX_NOTES} notes name."


@dataclass
class SourceStats:
    """What is known of a source beside its tokens. JSON can hold it."""

    rows: int = 0
    dropped: int = 0
    """The rows that gave no example, for any reason."""
    notes: dict[str, int] = field(default_factory=dict)
    """For each note, how many rows it is about."""
    first_rows: dict[str, str] = field(default_factory=dict)
    """For each of `Notes.kinds`, the first row."""
    rewrites: list[str] = field(default_factory=list)
    class_names: list[str] = field(default_factory=list)
    """Of a `ClassLabel` column that holds the labels, in its order."""
    largest_id: int = -1
    largest_id_place: str = ""
    longest: int = 0
    """The `max_length` that the rows need, apart from those that are split into windows."""
    longest_place: str = ""
    has_windows: bool = False
    media_digest: str = ""
    """Of the content of all images and sounds."""

    def add(self, place: str, facts: Facts) -> None:
        """Rows are added in their order, whichever process encoded them."""
        self.rows += 1
        self.dropped += not facts.kept
        self.class_names = self.class_names or facts.class_names
        if facts.largest_id > self.largest_id:
            self.largest_id, self.largest_id_place = facts.largest_id, place
        self.has_windows |= facts.in_windows
        if facts.length > self.longest and not facts.in_windows:
            self.longest, self.longest_place = facts.length, place
        messages: set[str] = set()
        for message in sorted(facts.notes.messages):
            is_listed = message in self.notes or len(self.notes) + len(messages) < MAX_NOTES
            messages.add(message if is_listed else _FURTHER_NOTES)
        for message in sorted(messages):
            self.notes[message] = self.notes.get(message, 0) + 1
        for cause in sorted(facts.notes.kinds):
            self.first_rows.setdefault(cause, place)
        self.rewrites = sorted({*self.rewrites, *facts.notes.rewrites})
