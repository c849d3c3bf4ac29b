"""Which examples of which sources make an epoch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from elm.data.store import Store
from elm.errors import ConfigError

MAX_REPEATED_EXAMPLES = 50_000_000


@dataclass(frozen=True)
class Mixture:
    stores: Sequence[Store]
    members: np.ndarray
    """[examples, 2]: a store's number, and an example's number in it."""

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


def hold_out(count: int, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Example numbers to train on and to evaluate on. Each side gets one at least, if there are two."""
    held = min(max(1, round(count * fraction)), count - 1)
    order = np.random.default_rng(seed).permutation(count)
    return np.sort(order[held:]), np.sort(order[:held])


def mix(stores: Sequence[Store], examples: Sequence[np.ndarray], weights: Sequence[float], seed: int) -> Mixture:
    """Join `examples` of each store. Weights repeat the scarcer sources, so that no example is left out."""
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
    return Mixture(stores, members)


def _repeat(numbers: np.ndarray, count: int, seed: int) -> np.ndarray:
    times, rest = divmod(count, len(numbers))
    return np.concatenate([np.tile(numbers, times), np.random.default_rng(seed).permutation(numbers)[:rest]])
