"""Which pages of the pool are in use, and which idle ones still hold a known prefix."""

from collections import OrderedDict
from collections.abc import Iterable


class Pages:
    """A full page is named by a digest of all tokens up to its end. It keeps the name until its room is needed."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._users = [0] * count
        # A stack, so that memory which has been touched is used again first.
        self._blank = list(reversed(range(count)))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._by_name: dict[bytes, int] = {}
        self._names: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def find(self, names: Iterable[bytes]) -> list[int]:
        """The pages of the longest known beginning."""
        found = []
        for name in names:
            if (page := self._by_name.get(name)) is None:
                break
            found.append(page)
        return found

    def take(self, count: int, shared: list[int] | None = None) -> list[int] | None:
        """The `shared` pages and `count` new ones, or nothing if they do not fit."""
        shared = shared or []
        if count + sum(page in self._idle for page in shared) > self.free:
            return None
        for page in shared:
            self._idle.pop(page, None)
        pages = shared + [self._blank.pop() if self._blank else self._evict() for _ in range(count)]
        for page in pages:
            self._users[page] += 1
        return pages

    def release(self, pages: list[int]) -> None:
        # A prefix is of no use without its beginning, so its end is evicted first.
        for page in reversed(pages):
            self._users[page] -= 1
            if self._users[page]:
                continue
            if page in self._names:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def name(self, page: int, name: bytes) -> None:
        if name not in self._by_name:
            self._by_name[name], self._names[page] = page, name

    def forget_names(self) -> None:
        self._blank += self._idle
        for table in (self._idle, self._by_name, self._names):
            table.clear()

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._by_name[self._names.pop(page)]
        return page
