"""The KV cache manager. It gives a sequence its pages and slots for all kinds of state together, or none."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field

from elm.infer.requests.sequence import Sequence
from elm.layers.state import StateKind


class PagePool:
    """A page with a `block_hash` keeps its content when it is released, until its room is needed."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self.ref_counts = [0] * num_pages
        # This is a stack, so that memory which is already resident is reused first.
        self._free_page_ids = list(reversed(range(num_pages)))
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._page_of_hash: dict[bytes, int] = {}
        self._hash_of_page: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._free_page_ids) + len(self._evictable)

    def is_cached(self, block_hash: bytes) -> bool:
        return block_hash in self._page_of_hash

    def acquire(self, block_hash: bytes) -> int:
        """Take a reference to a cached page."""
        page = self._page_of_hash[block_hash]
        self._evictable.pop(page, None)
        self.ref_counts[page] += 1
        return page

    def allocate(self) -> int:
        page = self._free_page_ids.pop() if self._free_page_ids else self._evict()
        self.ref_counts[page] = 1
        return page

    def release(self, pages: list[int]) -> None:
        # A prefix is of no use without its beginning, so its end is evicted first.
        for page in reversed(pages):
            self.ref_counts[page] -= 1
            if self.ref_counts[page]:
                continue
            if page in self._hash_of_page:
                self._evictable[page] = None
            else:
                self._free_page_ids.append(page)

    def cache(self, page: int, block_hash: bytes) -> None:
        if block_hash not in self._page_of_hash:
            self._page_of_hash[block_hash] = page
            self._hash_of_page[page] = block_hash

    def reset_prefix_cache(self) -> None:
        self._free_page_ids += self._evictable
        for table in (self._evictable, self._page_of_hash, self._hash_of_page):
            table.clear()

    def _evict(self) -> int:
        page, _ = self._evictable.popitem(last=False)
        del self._page_of_hash[self._hash_of_page.pop(page)]
        return page


@dataclass(slots=True)
class Holding:
    """The bookkeeping for one sequence's row of a page table, which is `Sequence.pages[kind]`."""

    num_hashed: int
    num_released: int = 0
    """The number of pages at the start of the row that were released."""
    position: int = 0
    """The number of tokens that a recurrent state has processed."""
    snapshots: list[int] = field(default_factory=list)
    """The positions at which a recurrent state is still to be cached, in order."""


class PagedTable:
    """A page table with a page for every `page_size` tokens, which is held until the sequence ends."""

    def __init__(self, kind: StateKind, num_pages: int, page_size: int) -> None:
        self.kind, self.page_size = kind, page_size
        self.pool = PagePool(num_pages)
        self.holdings: dict[Sequence, Holding] = {}

    def longest_hit(self, sequence: Sequence, limit: int) -> int:
        """Return the length of the sequence's longest cached prefix, in full pages and up to `limit`."""
        return next((page for page in range(limit) if not self._is_cached(sequence, page)), limit)

    def attach(self, sequence: Sequence, hit: int) -> None:
        """Give the sequence the cached pages that it needs among the first `hit`."""
        first = self._first_needed(hit * self.page_size)
        cached = [self.pool.acquire(self._hash(sequence, page)) for page in range(first, hit)]
        sequence.pages[self.kind] = [0] * first + cached
        self.holdings[sequence] = Holding(hit, first)

    def num_missing(self, sequence: Sequence, end: int) -> int:
        """Count the pages to allocate for a step up to `end`. A prompt is reserved whole, so that it can finish."""
        return -(-max(end, len(sequence.tokens)) // self.page_size) - len(sequence.pages[self.kind])

    def grow(self, sequence: Sequence, count: int) -> None:
        sequence.pages[self.kind] += [self.pool.allocate() for _ in range(count)]

    def publish(self, sequence: Sequence, end: int) -> None:
        """Add full pages to the prefix cache. Layers write before they read, so this can precede the step."""
        holding = self.holdings[sequence]
        while (page := holding.num_hashed) < self._num_known(sequence, end):
            self.pool.cache(sequence.pages[self.kind][page], self._hash(sequence, page))
            holding.num_hashed += 1

    def advance(self, sequence: Sequence) -> None:
        """Update the table between steps, when `sequence.num_computed` may have grown."""

    def free(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages.pop(self.kind)[self.holdings.pop(sequence).num_released :])

    def _num_known(self, sequence: Sequence, end: int) -> int:
        """Count the full pages before `end`, but for those with a pending token, which cannot be hashed yet."""
        return min(end, len(sequence.tokens)) // self.page_size

    def _first_needed(self, position: int) -> int:
        """Return the first page that the token at `position` sees."""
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
        holding, position = self.holdings[sequence], sequence.num_computed
        first = min(self._first_needed(position), self._num_known(sequence, position))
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
        """Return whether another sequence is about to take a snapshot that gives this one a longer hit."""
        pending = ((other, end // self.page_size) for other, held in self.holdings.items() for end in held.snapshots)
        return any(
            hit < pages <= limit and self._hash(other, pages - 1) == self._hash(sequence, pages - 1)
            for other, pages in pending
        )


class CrossTable(PagedTable):
    """A page table for the encoder's tokens. Each depends on the whole input, so all pages are shared or none."""

    def longest_hit(self, sequence: Sequence, limit: int) -> int:
        return limit

    def attach(self, sequence: Sequence, hit: int) -> None:
        count = self._num_pages(sequence)
        sequence.needs_encoding = super().longest_hit(sequence, count) < count
        super().attach(sequence, 0 if sequence.needs_encoding else count)

    def num_missing(self, sequence: Sequence, end: int) -> int:
        return self._num_pages(sequence) - len(sequence.pages[self.kind])

    def _num_known(self, sequence: Sequence, end: int) -> int:
        return self._num_pages(sequence)

    def _num_pages(self, sequence: Sequence) -> int:
        return -(-len(sequence.source) // self.page_size)

    def _hash(self, sequence: Sequence, page: int) -> bytes:
        return sequence.block_hashes.root + page.to_bytes(4)


TABLES = {"paged": PagedTable, "windowed": WindowedTable, "recurrent": RecurrentTable, "cross": CrossTable}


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
        """Start a sequence after its longest cached prefix. Return False if `budget` tokens do not fit."""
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
            # Take snapshots where the prompt diverges from earlier ones, and at its end for the chat's next turn.
            positions = {pages * self.page_size for pages in (shared, last_full) if pages > hit}
            self._recurrent.holdings[sequence].snapshots = sorted(positions)
        return True

    def next_stop(self, sequence: Sequence) -> int:
        """Return the position that the sequence's next step must not pass: that of a snapshot, or its end."""
        snapshots = () if self._recurrent is None else self._recurrent.holdings[sequence].snapshots
        return snapshots[0] if snapshots else sequence.length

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
