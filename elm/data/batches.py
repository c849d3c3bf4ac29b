"""Batches as a pure function of the step, so that the step is all there is to resume."""

import hashlib
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from elm.console import counted
from elm.data.media import Media
from elm.data.media.image_rows import image_arrays
from elm.data.media.images import ImageReader
from elm.data.mixture import Mixture
from elm.data.tokens import Tokens
from elm.files import checksum


def pack(lengths: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """Indices of examples, and bounds: row `r` holds `indices[bounds[r] : bounds[r + 1]]`.

    Each row starts with the longest example left. It then takes one that fills it exactly, else the longest that
    leaves room for another, else the longest that fits. Rows come in the order of their first examples.
    """
    by_length = np.argsort(lengths, kind="stable")
    distinct, firsts, counts = (part.tolist() for part in np.unique(lengths[by_length], True, return_counts=True))
    cursors, left = dict(zip(distinct, firsts, strict=True)), dict(zip(distinct, counts, strict=True))
    row_of = np.empty(len(lengths), np.int64)
    rows = 0
    while distinct:
        room = capacity
        while fitting := bisect_right(distinct, room):
            if room < capacity and distinct[fitting - 1] != room:
                fitting = bisect_right(distinct, room - distinct[0]) or fitting
            length = distinct[fitting - 1]
            row_of[by_length[cursors[length]]] = rows
            room -= length
            cursors[length] += 1
            left[length] -= 1
            if not left[length]:
                del distinct[fitting - 1]
        rows += 1
    first_of_row = np.unique(row_of, return_index=True)[1][row_of]
    indices = np.argsort(first_of_row, kind="stable")
    return indices, np.append(np.flatnonzero(np.diff(first_of_row[indices], prepend=-1)), len(lengths))


Batch = dict[str, np.ndarray]
"""Arrays of [rows, length].

`input_ids`; `positions`, from 0 in each segment; `segment_ids`, from 1, with 0 for the padding at the right; and
`trained`, true where a token is a target, predicted from the one before it. An encoder's scalars are float32 [rows].
Where there are images, `tiles` holds each token's `Tile`, or 0.
"""

SHORTEST_BUCKET = 64


@dataclass(frozen=True)
class Summary:
    rows: int
    """Read from the sources, before any were held out or repeated."""
    dropped: int
    """Of this split's rows, those that left nothing to train on."""
    examples: int
    """In an epoch, as are the counts below."""
    cut: int
    tokens: int
    trained_tokens: int
    sequences: int
    """Rows of the batches, padding aside."""

    def __str__(self) -> str:
        text = f"{counted(self.examples, 'example')} from {counted(self.rows, 'row')}"
        text += f", in {counted(self.sequences, 'sequence')} with {counted(self.tokens, 'token')}"
        text += f", {self.trained_tokens:,} of them trained." if self.trained_tokens else "."
        text += f" {self.cut:,} cut at max_length." if self.cut else ""
        return text + (f" {self.dropped:,} dropped, with nothing to train within max_length." if self.dropped else "")


class Batches:
    """`size` packed rows or examples in each step. Without a `seed` their order is never shuffled.

    Where examples have up to `width` sequences, each takes `width` adjacent rows, and a batch has `size * width`.
    """

    def __init__(
        self,
        mixture: Mixture,
        *,
        size: int,
        max_length: int,
        packing: bool,
        seed: int | None = None,
        scalars: tuple[str, ...] = (),
        images: ImageReader | None = None,
    ) -> None:
        self._mixture, self._size, self.max_length = mixture, size, max_length
        self._packing, self._seed, self._scalars = packing, seed, scalars
        lengths, sequences = mixture.counts("tokens"), mixture.counts("sequences")
        unpacked = np.arange(len(mixture) + 1)
        layout: tuple[np.ndarray, np.ndarray] = pack(lengths, max_length) if packing else (unpacked[:-1], unpacked)
        self._members, self._bounds = layout
        self._slots = len(self._bounds) - 1
        self._order = lru_cache(maxsize=2)(self._shuffle)
        self._ready: dict[int, Batch] = {}
        self._wanted = np.ones(size, bool)
        self.source_stats = [store.stats for store in mixture.stores]
        self.notes = [message for store in mixture.stores for message in store.notes]
        """What was left out of the rows or changed in them, with counts."""
        self.rewrites = sorted({kind for stats in self.source_stats for kind in stats.rewrites})
        """What was rewritten for the chat template."""
        self.token_checksum = checksum([store.token_checksum for store in mixture.stores])
        """Changes with the tokens and with which of them train. Runs record it, so its definition is fixed."""
        self._images = images
        self.has_media = any(stats.media_digest for stats in self.source_stats)
        self.width = int(sequences.max())
        self.steps_per_epoch = -(-self._slots // size)
        self.summary = Summary(
            rows=sum(store.stats.rows for store in mixture.stores),
            dropped=mixture.dropped,
            examples=len(mixture),
            cut=int(mixture.counts("cut").sum()),
            tokens=int(lengths.sum()),
            trained_tokens=int(mixture.counts("trained").sum()),
            sequences=self._slots if packing else int(sequences.sum()),
        )

    def __getitem__(self, step: int) -> Batch:
        return self._ready.pop(step) if step in self._ready else self._make(step)

    def prefetch(self, step: int) -> None:
        self._ready = {step: self._make(step)}

    def read_only(self, choose: Callable[[int, int], np.ndarray]) -> None:
        """Leave other hosts' rows empty. Only packed batches can, as their length does not depend on the rows."""
        if self._packing and not self.has_media:
            self._wanted = choose(self._size, self.max_length)

    def _make(self, step: int) -> Batch:
        rows: list[list[Tokens]] = [[] for _ in range(self._size * self.width)]
        media: list[list[list[Media]]] = [[] for _ in rows]
        images = self._images if self.has_media else None
        for slot, members in enumerate(self._members_at(step)):
            for store, example in map(self._mixture.__getitem__, members if self._wanted[slot] else ()):
                for offset, sequence in enumerate(store.sequences(example)):
                    rows[slot * self.width + offset].append(sequence)
                    media[slot * self.width + offset].append(store.media(example) if images else [])
        longest = max(sum(len(sequence.ids) for sequence in row) for row in rows)
        batch = assemble(rows, self.max_length if self._packing else min(bucket(longest), self.max_length))
        for name in self._scalars:
            column = np.repeat(np.array([values[name] for values in self.values(step)], np.float32), self.width)
            batch[name] = np.pad(column, (0, len(rows) - len(column)))
        return batch | (image_arrays(images, batch, media) if images else {})

    def __iter__(self) -> Iterator[Batch]:
        """The first epoch."""
        return map(self.__getitem__, range(self.steps_per_epoch))

    def values(self, step: int) -> list[dict[str, Any]]:
        """The `values` of the step's examples, in order."""
        members = np.concatenate(self._members_at(step))
        return [store.values(example) for store, example in map(self._mixture.__getitem__, members)]

    def media(self, step: int) -> list[list[Media]]:
        """The images or sounds of the step's examples, in order. They are not decoded."""
        members = np.concatenate(self._members_at(step))
        return [store.media(example) for store, example in map(self._mixture.__getitem__, members)]

    def distinct(self, name: str) -> set[Any]:
        """What the examples have for one of their `values`."""
        return {
            store.values(example)[name] for store, example in map(self._mixture.__getitem__, range(len(self._mixture)))
        }

    def sample_prompts(self, count: int) -> list[list[int]]:
        """What comes before the first trained token, in the first examples."""
        examples = map(self._mixture.__getitem__, range(min(count, len(self._mixture))))
        sequences = (store.sequences(example)[0] for store, example in examples)
        return [ids[: 1 + np.append(trained[1:], True).argmax()].tolist() for ids, trained in sequences]

    @cached_property
    def fingerprint(self) -> str:
        """Of the content, tokenizer, template, `max_length` and choice of examples."""
        stores = "".join(store.fingerprint for store in self._mixture.stores)
        return hashlib.sha256(stores.encode() + self._mixture.members.tobytes()).hexdigest()

    def _shuffle(self, epoch: int) -> np.ndarray:
        if self._seed is None:
            return np.arange(self._slots)
        return np.random.default_rng([self._seed, epoch + 1]).permutation(self._slots)

    def _members_at(self, step: int) -> list[np.ndarray]:
        epoch, index = divmod(int(step), self.steps_per_epoch)
        slots = self._order(epoch)[index * self._size : (index + 1) * self._size]
        return [self._members[self._bounds[slot] : self._bounds[slot + 1]] for slot in slots]


def bucket(length: int) -> int:
    """Round up to a power of two, since each length needs its own compile."""
    return max(SHORTEST_BUCKET, 1 << int(length - 1).bit_length())


def assemble(rows: list[list[Tokens]], length: int) -> Batch:
    batch = {name: np.zeros((len(rows), length), np.int32) for name in ("input_ids", "positions", "segment_ids")}
    batch["trained"] = np.zeros((len(rows), length), bool)
    for row, sequences in enumerate(rows):
        end = 0
        for segment, (ids, trained) in enumerate(sequences, 1):
            start, end = end, end + len(ids)
            batch["input_ids"][row, start:end] = ids
            batch["positions"][row, start:end] = np.arange(len(ids))
            batch["segment_ids"][row, start:end] = segment
            batch["trained"][row, start + 1 : end] = trained[1:]
    return batch
