"""Which pages of one pool are in use, and which idle ones still hold a known prefix."""

from collections import OrderedDict
from collections.abc import Sequence


class PagePool:
    """A page with a `block_hash` keeps its content when it is released, until its room is needed."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self.ref_counts = [0] * num_pages
        # A stack, so that memory which has been touched is used again first.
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

    def release(self, pages: Sequence[int]) -> None:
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
