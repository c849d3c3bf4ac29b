"""Which examples of which sources make an epoch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from elm.data.cache import Store
from elm.errors import ConfigError

MAX_REPEATED_EXAMPLES = 50_000_000
# Not the run's seed, so that runs which differ in it are evaluated on the same rows.
_SPLIT_SEED = 42


@dataclass(frozen=True)
class Mixture:
    stores: Sequence[Store]
    members: np.ndarray
    """[examples, 2]: a store's number, and an example's number in it."""
    dropped: int = 0
    """The rows that would be among them, and gave no example."""

    def __len__(self) -> int:
        return len(self.members)

    def counts(self, name: str) -> np.ndarray:
        """One of the stores' quantities, for each member."""
        firsts = np.cumsum([0, *map(len, self.stores)])
        joined = np.concatenate([store.counts(name) for store in self.stores])
        return joined[firsts[self.members[:, 0]] + self.members[:, 1]]

    def __getitem__(self, member: int) -> tuple[Store, int]:
        store, example = self.members[member].tolist()
        return self.stores[store], example


class Subset(NamedTuple):
    """Some of a store's examples, by number."""

    examples: np.ndarray
    dropped: int = 0


def hold_out_rows(store: Store, fraction: float) -> tuple[Subset, Subset]:
    """The parts to train on and to evaluate on. All examples of a row are on one side, whatever `max_length` is."""
    rows, stats = store.source_rows, store.stats
    order = np.random.default_rng(_SPLIT_SEED).permutation(stats.rows)
    has_examples = np.isin(order, rows)
    chosen = has_examples[: _held_count(stats.rows, fraction)]
    count = min(max(1, int(chosen.sum())), int(has_examples.sum()) - 1)
    is_held, dropped = np.isin(rows, order[has_examples][:count]), int((~chosen).sum())
    return Subset(np.flatnonzero(~is_held), stats.dropped - dropped), Subset(np.flatnonzero(is_held), dropped)


def hold_out_end(store: Store, fraction: float) -> tuple[Subset, Subset]:
    """For a source that is one long document."""
    first = len(store) - _held_count(len(store), fraction)
    return Subset(np.arange(first)), Subset(np.arange(first, len(store)))


def hold_out_examples(store: Store, fraction: float, seed: int) -> tuple[Subset, Subset]:
    """For runs without `Conventions.split_by_rows`."""
    count, order = _held_count(len(store), fraction), np.random.default_rng(seed).permutation(len(store))
    return Subset(np.sort(order[count:]), store.stats.dropped), Subset(np.sort(order[:count]))


def _held_count(count: int, fraction: float) -> int:
    """Each side gets one at least, if there are two."""
    return min(max(1, round(count * fraction)), count - 1)


def mix(stores: Sequence[Store], parts: Sequence[Subset], weights: Sequence[float], seed: int) -> Mixture:
    """Join a part of each store. Weights repeat the scarcer sources, so that no example is left out."""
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
