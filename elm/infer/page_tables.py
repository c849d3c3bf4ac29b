"""For each kind of state, which pages a sequence needs and which it can take from the prefix cache."""

from dataclasses import dataclass, field

from elm.infer.page_pool import PagePool
from elm.infer.sequence import Sequence
from elm.layers.state import StateKind


@dataclass(slots=True)
class Holding:
    """The bookkeeping of one sequence's row, which is `Sequence.pages[kind]`."""

    num_hashed: int
    num_released: int = 0
    """So many entries at the start of the row are no longer held."""
    position: int = 0
    """How many tokens a recurrent state has taken in."""
    snapshots: list[int] = field(default_factory=list)
    """The positions at which a recurrent state is still to be cached, in order."""


class PagedTable:
    """A page for every `page_size` tokens, held until the sequence ends."""

    def __init__(self, kind: StateKind, num_pages: int, page_size: int) -> None:
        self.kind, self.page_size = kind, page_size
        self.pool = PagePool(num_pages)
        self.holdings: dict[Sequence, Holding] = {}

    def longest_hit(self, sequence: Sequence, limit: int) -> int:
        """The most full pages, up to `limit`, after which the sequence could go on from the cache."""
        return next((page for page in range(limit) if not self._is_cached(sequence, page)), limit)

    def attach(self, sequence: Sequence, hit: int) -> None:
        """Take what the cache has of the first `hit` pages."""
        first = self._first_needed(hit * self.page_size)
        cached = [self.pool.acquire(self._hash(sequence, page)) for page in range(first, hit)]
        sequence.pages[self.kind] = [0] * first + cached
        self.holdings[sequence] = Holding(hit, first)

    def num_missing(self, sequence: Sequence, end: int) -> int:
        """For a step that computes the tokens up to `end`. A whole prompt is reserved at once, so it can finish."""
        return -(-max(end, len(sequence.tokens)) // self.page_size) - len(sequence.pages[self.kind])

    def grow(self, sequence: Sequence, count: int) -> None:
        sequence.pages[self.kind] += [self.pool.allocate() for _ in range(count)]

    def publish(self, sequence: Sequence, end: int) -> None:
        """Each layer writes before it reads, so a page can be shared in the very step that fills it."""
        holding = self.holdings[sequence]
        while (page := holding.num_hashed) < end // self.page_size:
            self.pool.cache(sequence.pages[self.kind][page], self._hash(sequence, page))
            holding.num_hashed += 1

    def advance(self, sequence: Sequence) -> None:
        """Between steps, when `sequence.num_computed` may have grown."""

    def free(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages.pop(self.kind)[self.holdings.pop(sequence).num_released :])

    def _first_needed(self, position: int) -> int:
        """The first page that the token at `position` sees."""
        return 0

    def _hash(self, sequence: Sequence, page: int) -> bytes:
        return sequence.block_hashes.of_page(page, self.page_size)

    def _is_cached(self, sequence: Sequence, page: int) -> bool:
        return self.pool.is_cached(self._hash(sequence, page))


class WindowedTable(PagedTable):
    """Pages are taken a step at a time, and released once the window has passed them."""

    def longest_hit(self, sequence: Sequence, limit: int) -> int:
        for page in reversed(range(limit)):
            if page < self._first_needed(limit * self.page_size):
                break
            if not self._is_cached(sequence, page):
                limit = page
        return limit

    def num_missing(self, sequence: Sequence, end: int) -> int:
        return -(-end // self.page_size) - len(sequence.pages[self.kind])

    def advance(self, sequence: Sequence) -> None:
        holding, first = self.holdings[sequence], self._first_needed(sequence.num_computed)
        if first > holding.num_released:
            self.publish(sequence, sequence.num_computed)
            self.pool.release(sequence.pages[self.kind][holding.num_released : first])
            holding.num_released = first

    def _first_needed(self, position: int) -> int:
        assert self.kind.window is not None
        return max(position + 1 - self.kind.window, 0) // self.page_size


class RecurrentTable(PagedTable):
    """The row is the slot that a step reads and the slot that it writes, with -1 for none.

    They are the same, except after a snapshot: that slot goes to the prefix cache, and the next step writes a new one.
    """

    def longest_hit(self, sequence: Sequence, limit: int) -> int:
        return next((hit for hit in range(limit, 0, -1) if self._is_cached(sequence, hit - 1)), 0)

    def attach(self, sequence: Sequence, hit: int) -> None:
        sequence.pages[self.kind] = [self.pool.acquire(self._hash(sequence, hit - 1)) if hit else -1, -1]
        self.holdings[sequence] = Holding(0, position=hit * self.page_size)

    def num_missing(self, sequence: Sequence, end: int) -> int:
        return int(sequence.pages[self.kind][1] < 0)

    def grow(self, sequence: Sequence, count: int) -> None:
        sequence.pages[self.kind][1] = self.pool.allocate()

    def publish(self, sequence: Sequence, end: int) -> None:
        """A snapshot can be read only once its step is over, so `advance` caches it."""

    def advance(self, sequence: Sequence) -> None:
        holding, (read, written) = self.holdings[sequence], sequence.pages[self.kind]
        if sequence.num_computed == holding.position:
            return
        if read not in (-1, written):
            self.pool.release([read])
        holding.position = sequence.num_computed
        sequence.pages[self.kind] = [written, written]
        if holding.snapshots[:1] == [holding.position]:
            self.pool.cache(written, self._hash(sequence, holding.snapshots.pop(0) // self.page_size - 1))
            sequence.pages[self.kind][1] = -1

    def free(self, sequence: Sequence) -> None:
        del self.holdings[sequence]
        self.pool.release(list({*sequence.pages.pop(self.kind)} - {-1}))

    def will_cache(self, sequence: Sequence, hit: int, limit: int) -> bool:
        """Whether another sequence is about to take a snapshot that gives this one a longer hit."""
        pending = ((other, at // self.page_size) for other, held in self.holdings.items() for at in held.snapshots)
        return any(
            hit < pages <= limit and self._hash(other, pages - 1) == self._hash(sequence, pages - 1)
            for other, pages in pending
        )


class CrossTable(PagedTable):
    """Pages for the encoder's tokens. Each depends on the whole source, so they are shared all or not at all."""

    def longest_hit(self, sequence: Sequence, limit: int) -> int:
        return limit

    def attach(self, sequence: Sequence, hit: int) -> None:
        count = self._num_pages(sequence)
        sequence.needs_encoding = super().longest_hit(sequence, count) < count
        super().attach(sequence, 0 if sequence.needs_encoding else count)

    def num_missing(self, sequence: Sequence, end: int) -> int:
        return self._num_pages(sequence) - len(sequence.pages[self.kind])

    def publish(self, sequence: Sequence, end: int) -> None:
        super().publish(sequence, self._num_pages(sequence) * self.page_size)

    def _num_pages(self, sequence: Sequence) -> int:
        return -(-len(sequence.source) // self.page_size)

    def _hash(self, sequence: Sequence, page: int) -> bytes:
        return sequence.block_hashes.root + page.to_bytes(4)


TABLES = {"paged": PagedTable, "windowed": WindowedTable, "recurrent": RecurrentTable, "cross": CrossTable}
