"""An epoch's examples, and their batches. A batch is a pure function of the step, so the step is all a run resumes."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from elm.console import counted
from elm.data.cache import Store
from elm.data.media import Media
from elm.data.media.image_rows import image_arrays
from elm.data.media.images import ImageReader
from elm.data.tokens import Tokens
from elm.errors import ConfigError
from elm.files import checksum

MAX_REPEATED_EXAMPLES = 50_000_000
# The split ignores the run's seed, so that runs with different seeds are evaluated on the same rows.
_SPLIT_SEED = 42

Batch = dict[str, np.ndarray]
"""Arrays of [rows, length].

`input_ids`; `positions`, from 0 in each segment; `segment_ids`, from 1, with 0 for the padding at the right; and
`trained`, true where a token is a target, predicted from the one before it. An encoder's scalars are float32 [rows].
Where there are images, `tiles` holds each token's `Tile`, or 0.
"""

SHORTEST_BUCKET = 64


@dataclass(frozen=True)
class Mixture:
    """The examples of one epoch, from one or more sources.

    `members` is [examples, 2]: a store's index, and an example's index in that store. `dropped` counts the rows
    that belong to this split but gave no example.
    """

    stores: Sequence[Store]
    members: np.ndarray
    dropped: int = 0

    def __len__(self) -> int:
        return len(self.members)

    def counts(self, name: str) -> np.ndarray:
        """Return `Store.counts(name)` for each member."""
        firsts = np.cumsum([0, *map(len, self.stores)])
        joined = np.concatenate([store.counts(name) for store in self.stores])
        return joined[firsts[self.members[:, 0]] + self.members[:, 1]]

    def examples(self, members: Iterable[int]) -> Iterator[tuple[Store, int]]:
        return ((self.stores[store], example) for store, example in self.members[list(members)].tolist())


class Subset(NamedTuple):
    """The indices of some of a store's examples."""

    examples: np.ndarray
    dropped: int = 0


def hold_out_rows(store: Store, fraction: float) -> tuple[Subset, Subset]:
    """Split a store into training and evaluation examples. All examples of a row stay on the same side."""
    rows, stats = store.source_rows, store.stats
    order = np.random.default_rng(_SPLIT_SEED).permutation(stats.rows)
    has_examples = np.isin(order, rows)
    chosen = has_examples[: _held_count(stats.rows, fraction)]
    count = min(max(1, int(chosen.sum())), int(has_examples.sum()) - 1)
    is_held, dropped = np.isin(rows, order[has_examples][:count]), int((~chosen).sum())
    return Subset(np.flatnonzero(~is_held), stats.dropped - dropped), Subset(np.flatnonzero(is_held), dropped)


def hold_out_end(store: Store, fraction: float) -> tuple[Subset, Subset]:
    """Split a source that is one long document."""
    first = len(store) - _held_count(len(store), fraction)
    return Subset(np.arange(first)), Subset(np.arange(first, len(store)))


def hold_out_examples(store: Store, fraction: float, seed: int) -> tuple[Subset, Subset]:
    """Split as runs without `Conventions.split_by_rows` do."""
    count, order = _held_count(len(store), fraction), np.random.default_rng(seed).permutation(len(store))
    return Subset(np.sort(order[count:]), store.stats.dropped), Subset(np.sort(order[:count]))


def _held_count(count: int, fraction: float) -> int:
    """Each side gets at least one item, if there are two."""
    return min(max(1, round(count * fraction)), count - 1)


def mix(stores: Sequence[Store], parts: Sequence[Subset], weights: Sequence[float], seed: int) -> Mixture:
    """Join a subset of each store. Weights repeat the scarcer sources, so that no example is left out."""
    examples = [part.examples for part in parts]
    if weights:
        shares = np.array(weights) / max(weights)
        sizes = np.array([len(numbers) for numbers in examples])
        counts = np.rint(shares * (sizes / shares).max())
        if not counts.sum() - sizes.sum() <= MAX_REPEATED_EXAMPLES:
            raise ConfigError(
                f"has weights that would repeat more than {MAX_REPEATED_EXAMPLES:,} rows in an epoch. "
                "Bring them closer, or shorten the largest source with num_rows.",
                "data",
            )
        examples = [_repeat(numbers, int(count), seed) for numbers, count in zip(examples, counts, strict=True)]
    members = np.concatenate([np.stack([np.full_like(part, store), part], 1) for store, part in enumerate(examples)])
    if weights:  # Spread each source evenly, so that the shares hold in an unshuffled run too.
        progress = np.concatenate([(np.arange(len(part)) + 0.5) / len(part) for part in examples])
        members = members[np.argsort(progress, kind="stable")]
    return Mixture(stores, members, sum(part.dropped for part in parts))


def _repeat(numbers: np.ndarray, count: int, seed: int) -> np.ndarray:
    times, rest = divmod(count, len(numbers))
    return np.concatenate([np.tile(numbers, times), np.random.default_rng(seed).permutation(numbers)[:rest]])


def pack(lengths: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the examples' indices and the rows' bounds. Row `r` holds `indices[bounds[r] : bounds[r + 1]]`.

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


@dataclass(frozen=True)
class Summary:
    rows: int
    """Rows read from the sources, before any were held out or repeated."""
    dropped: int
    """Rows of this split that left nothing to train on."""
    examples: int
    """Examples in one epoch. The counts below are per epoch too."""
    cut: int
    tokens: int
    trained_tokens: int
    sequences: int
    """Rows in the batches, not counting padding rows."""

    def __str__(self) -> str:
        text = f"{counted(self.examples, 'example')} from {counted(self.rows, 'row')}"
        text += f", in {counted(self.sequences, 'sequence')} with {counted(self.tokens, 'token')}"
        text += f", {self.trained_tokens:,} of them trained." if self.trained_tokens else "."
        text += f" {self.cut:,} cut at max_length." if self.cut else ""
        return text + (f" {self.dropped:,} dropped, with nothing to train within max_length." if self.dropped else "")


class Batches:
    """The batches of one split. `batches[step]` has `size` examples, or `size` packed rows, as NumPy arrays.

    Each epoch is shuffled unless `seed` is None. If examples have up to `width` sequences, as preference pairs do,
    each takes `width` adjacent rows, and a batch has `size * width` rows.

        input_ids, values = batches[0]["input_ids"], batches.values(0)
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
        """Messages on what was left out of the rows or changed in them, with counts."""
        self.rewrites = sorted({kind for stats in self.source_stats for kind in stats.rewrites})
        """The chat template rewrites that the rows needed."""
        self.token_checksum = checksum([store.token_checksum for store in mixture.stores])
        """Checksum of the ids, trained masks and offsets. Runs record it, so its definition must not change."""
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
        """Leave other hosts' rows empty. This needs packing, since otherwise the length depends on every row."""
        if self._packing and not self.has_media:
            self._wanted = choose(self._size, self.max_length)

    def _make(self, step: int) -> Batch:
        rows: list[list[Tokens]] = [[] for _ in range(self._size * self.width)]
        media: list[list[list[Media]]] = [[] for _ in rows]
        images = self._images if self.has_media else None
        for slot, members in enumerate(self._members_at(step)):
            for store, example in self._mixture.examples(members if self._wanted[slot] else ()):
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
        """Iterate over the first epoch."""
        return map(self.__getitem__, range(self.steps_per_epoch))

    def values(self, step: int) -> list[dict[str, Any]]:
        """Return the `Example.values` of the step's examples, in order."""
        return [store.values(example) for store, example in self._examples_at(step)]

    def media(self, step: int) -> list[list[Media]]:
        """Return the images or audio of the step's examples, in order and not decoded."""
        return [store.media(example) for store, example in self._examples_at(step)]

    def origins(self) -> np.ndarray:
        """Return each example's source, its row there and its index in the store, in the order of the first epoch."""
        members = np.concatenate([part for step in range(self.steps_per_epoch) for part in self._members_at(step)])
        stores, examples = self._mixture.stores, self._mixture.members[members].tolist()
        return np.array([(store, stores[store].source_rows[example], example) for store, example in examples])

    def distinct(self, name: str) -> set[Any]:
        """Return the distinct values that the examples have under `name`."""
        return {store.values(example)[name] for store, example in self._mixture.examples(range(len(self._mixture)))}

    def sample_prompts(self, count: int) -> list[list[int]]:
        """Return the ids before the first trained token, for the first `count` examples."""
        examples = self._mixture.examples(range(min(count, len(self._mixture))))
        sequences = (store.sequences(example)[0] for store, example in examples)
        return [ids[: 1 + np.append(trained[1:], True).argmax()].tolist() for ids, trained in sequences]

    @cached_property
    def fingerprint(self) -> str:
        """Checksum of the content, tokenizer, template, `max_length` and choice of examples."""
        stores = "".join(store.fingerprint for store in self._mixture.stores)
        return checksum(stores.encode() + self._mixture.members.tobytes())

    def _shuffle(self, epoch: int) -> np.ndarray:
        if self._seed is None:
            return np.arange(self._slots)
        return np.random.default_rng([self._seed, epoch + 1]).permutation(self._slots)

    def _members_at(self, step: int) -> list[np.ndarray]:
        epoch, index = divmod(int(step), self.steps_per_epoch)
        slots = self._order(epoch)[index * self._size : (index + 1) * self._size]
        return [self._members[self._bounds[slot] : self._bounds[slot + 1]] for slot in slots]

    def _examples_at(self, step: int) -> Iterator[tuple[Store, int]]:
        return self._mixture.examples(np.concatenate(self._members_at(step)))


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
