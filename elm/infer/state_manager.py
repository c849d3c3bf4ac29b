"""The pages and slots of every kind of state, given to a sequence all together or not at all."""

from collections.abc import Mapping

from elm.infer.page_tables import TABLES, PagedTable, RecurrentTable
from elm.infer.sequence import Sequence
from elm.layers.state import StateKind


class StateManager:
    def __init__(self, num_pages: Mapping[StateKind, int], page_size: int) -> None:
        self.page_size = page_size
        self.tables = [TABLES[kind.name](kind, count, page_size) for kind, count in num_pages.items()]
        self.rewindable = all(kind.rewindable for kind in num_pages)
        self._shareable = [table for table in self.tables if table.kind.shareable]
        self._recurrent = next((table for table in self.tables if isinstance(table, RecurrentTable)), None)

    @property
    def num_pages(self) -> int:
        return sum(table.pool.num_pages for table in self._shareable)

    @property
    def num_free_pages(self) -> int:
        return sum(table.pool.num_free for table in self._shareable)

    def admit(self, sequence: Sequence, budget: int) -> bool:
        """Begin after the longest cached prefix, with room for a step of `budget` tokens."""
        # Logits come only from tokens that are computed: the last one always, and all of a prompt that is scored.
        last_full = (len(sequence.tokens) - 1) // self.page_size
        limit = 0 if sequence.scores_prompt else last_full
        shared = _longest_hit(self._shareable, sequence, limit)
        hit = shared if self._recurrent is None else _longest_hit(self.tables, sequence, shared)
        if self._recurrent is not None and self._recurrent.will_cache(sequence, hit, limit):
            return False
        for table in self.tables:
            table.attach(sequence, hit)
        if not self.reserve(sequence, min(hit * self.page_size + budget, len(sequence.tokens))):
            self.free(sequence)
            return False
        sequence.num_computed = hit * self.page_size
        if self._recurrent is not None:
            # Snapshot where it diverges from earlier prompts, and at its prompt's end for the chat's next turn.
            positions = {pages * self.page_size for pages in (shared, last_full) if pages > hit}
            self._recurrent.holdings[sequence].snapshots = sorted(positions)
        return True

    def next_stop(self, sequence: Sequence) -> int:
        """The position that the sequence's next step must not pass: that of a snapshot, or its end."""
        snapshots = () if self._recurrent is None else self._recurrent.holdings[sequence].snapshots
        return snapshots[0] if snapshots else len(sequence.tokens)

    def reserve(self, sequence: Sequence, end: int) -> bool:
        """Make room for a step that computes the tokens up to `end`."""
        missing = [(table, count) for table in self.tables if (count := table.num_missing(sequence, end)) > 0]
        if any(count > table.pool.num_free for table, count in missing):
            return False
        for table, count in missing:
            table.grow(sequence, count)
        return True

    def publish(self, sequence: Sequence, end: int) -> None:
        for table in self.tables:
            table.publish(sequence, end)

    def advance(self, sequence: Sequence) -> None:
        for table in self.tables:
            table.advance(sequence)

    def free(self, sequence: Sequence) -> None:
        for table in self.tables:
            table.free(sequence)

    def reset_prefix_cache(self) -> None:
        for table in self.tables:
            table.pool.reset_prefix_cache()


def _longest_hit(tables: list[PagedTable], sequence: Sequence, limit: int) -> int:
    """A shorter hit in one table may fall on a gap in another, so they are asked until all agree."""
    agreed = 0
    while agreed < len(tables):
        hit = tables[agreed].longest_hit(sequence, limit)
        agreed = 0 if hit < limit and agreed else agreed + 1
        limit = hit
    return limit
