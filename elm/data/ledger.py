"""An account of all that a source's rows hold: it is used, named with a count, or refused."""

from dataclasses import dataclass, field

from elm.data.encoding import Facts

MAX_NOTES = 50
_FURTHER_NOTES = f"More was left out than these {MAX_NOTES} notes name."


@dataclass
class Ledger:
    """What is known of a source beside its tokens. JSON can hold it."""

    rows: int = 0
    dropped: int = 0
    """The rows that gave no example, for any reason."""
    notes: dict[str, int] = field(default_factory=dict)
    """For each note, how many rows it is about."""
    rereadings: dict[str, str] = field(default_factory=dict)
    """For each of `Notes.rereadings`, the first row."""
    spelled: list[str] = field(default_factory=list)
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
        for cause in sorted(facts.notes.rereadings):
            self.rereadings.setdefault(cause, place)
        self.spelled = sorted({*self.spelled, *facts.notes.spelled})
