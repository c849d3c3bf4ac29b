"""Encoding one row into examples and statistics. It needs no other row, so any process can do it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from elm.data.chat.messages import from_json, is_blank
from elm.data.chat.template import Chat
from elm.data.encoders import Example, RowEncoder
from elm.data.labels import ClassName
from elm.data.notes import Notes
from elm.data.rows import PromptStyle, TrackedRow, name_fields, note_unused, refuse_media
from elm.errors import DataError

MAX_NOTES = 50
_FURTHER_NOTES = f"More was left out than these {MAX_NOTES} notes name."


@dataclass
class RowStats:
    notes: Notes
    kept: bool = False
    largest_id: int = -1
    length: int = 0
    """The `max_length` that the row's examples need, unless it is split into windows."""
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
    """Replaces `max_length` for rows that the encoder splits into windows."""

    def examples(self, place: str, given: object, row_stats: RowStats, notes: Notes) -> Iterator[Example]:
        """Yield a row's examples, and fill in `row_stats`. `notes` comes from the caller's `collecting()`."""
        try:
            row = name_fields(given, self.columns)
            row.folder = getattr(place, "folder", row.folder)
            refuse_media(row, self.encoder.media_fields, has_columns=bool(self.columns))
            chat = self.chat.without_template if self.style.skips_template(row) else self.chat
            self.style.write_prompt(row)
            splits = self.encoder.splits
            row_stats.in_windows = splits(row) if callable(splits) else splits
            max_length = self.window if self.window and row_stats.in_windows else self.max_length
            for example in self.encoder.encode(row, _chat_for(row, chat), max_length):
                row_stats.kept = True
                row_stats.length = max(
                    row_stats.length, *(len(ids) + self.encoder.reserved for ids, _ in example.sequences)
                )
                row_stats.largest_id = max(row_stats.largest_id, self._largest_id(example))
                yield example
            note_unused(row)
            row_stats.class_names = self._class_names(row)
        except DataError as error:
            raise DataError(str(error) if str(error).startswith(place) else f"{place}: {error}") from error
        row_stats.notes.update(notes.take())

    def _class_names(self, row: TrackedRow) -> list[str]:
        label = dict(row).get("label") if "label" in row.read and "label" not in self.encoder.scalars else None
        return list(label.names) if isinstance(label, ClassName) else []

    def _largest_id(self, example: Example) -> int:
        """The image token does not count. It is never embedded, so it may lie beyond the vocabulary."""
        image_id = self.chat.images.form.image_id if self.chat.images and example.media else -1
        return max((int(ids.max(initial=-1, where=ids != image_id)) for ids, _ in example.sequences), default=-1)


def _chat_for(row: TrackedRow, chat: Chat) -> Chat:
    """Apply the row's `chat_template_kwargs`, as TRL does."""
    if not chat.has_template or is_blank(given := row.get("chat_template_kwargs")):
        return chat
    variables = from_json(given, "chat_template_kwargs")
    if not isinstance(variables, Mapping):
        raise DataError(f"chat_template_kwargs must be an object, and is {variables!r:.60}.")
    return chat.with_variables(variables)


@dataclass
class SourceStats:
    """Statistics of one source. They are stored as JSON beside its tokens."""

    rows: int = 0
    dropped: int = 0
    """Rows that gave no example, for any reason."""
    notes: dict[str, int] = field(default_factory=dict)
    """The number of rows that each note applies to."""
    first_rows: dict[str, str] = field(default_factory=dict)
    """The location of the first row of each kind in `Notes.kinds`."""
    rewrites: list[str] = field(default_factory=list)
    class_names: list[str] = field(default_factory=list)
    """The class names, in order, if the labels come from a `ClassLabel` column."""
    largest_id: int = -1
    largest_id_place: str = ""
    longest: int = 0
    """The `max_length` that the rows need, apart from those that are split into windows."""
    longest_place: str = ""
    has_windows: bool = False
    media_digest: str = ""
    """Digest of the content of all images and audio."""

    def add(self, place: str, row_stats: RowStats) -> None:
        """Rows are added in their order, whichever process encoded them."""
        self.rows += 1
        self.dropped += not row_stats.kept
        self.class_names = self.class_names or row_stats.class_names
        if row_stats.largest_id > self.largest_id:
            self.largest_id, self.largest_id_place = row_stats.largest_id, place
        self.has_windows |= row_stats.in_windows
        if row_stats.length > self.longest and not row_stats.in_windows:
            self.longest, self.longest_place = row_stats.length, place
        messages: set[str] = set()
        for message in sorted(row_stats.notes.messages):
            is_listed = message in self.notes or len(self.notes) + len(messages) < MAX_NOTES
            messages.add(message if is_listed else _FURTHER_NOTES)
        for message in sorted(messages):
            self.notes[message] = self.notes.get(message, 0) + 1
        for kind in sorted(row_stats.notes.kinds):
            self.first_rows.setdefault(kind, place)
        self.rewrites = sorted({*self.rewrites, *row_stats.notes.rewrites})
