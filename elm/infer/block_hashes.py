"""The keys of the prefix cache. A page's hash covers all that decides its content."""

import hashlib
from array import array
from collections.abc import Sequence
from typing import NamedTuple


class MediaSpan(NamedTuple):
    """Tokens that stand for an image or a sound. Their ids are the same whatever it shows, so its digest counts too."""

    start: int
    stop: int
    digest: bytes


class BlockHashes:
    """Each page's hash chains the one before it, and so stands for the whole prefix."""

    def __init__(self, tokens: list[int], media: Sequence[MediaSpan], *keys: object) -> None:
        """`tokens` may grow. The `keys` are whatever else changes every page, such as the adapter."""
        self.root = hashlib.sha256(repr(keys).encode()).digest()
        self._tokens, self._media = tokens, media
        self._hashes: list[bytes] = []

    def of_page(self, page: int, page_size: int) -> bytes:
        while (count := len(self._hashes)) <= page:
            start, stop = count * page_size, (count + 1) * page_size
            digest = hashlib.sha256(self._hashes[-1] if count else self.root)
            digest.update(array("i", self._tokens[start:stop]))
            for span in self._media:
                if span.start < stop and start < span.stop:
                    digest.update(repr(span).encode())
            self._hashes.append(digest.digest())
        return self._hashes[page]
