"""Find the pattern that repeats in a model's layers, so that each kind of layer is compiled as few times as can be."""

from collections.abc import Hashable, Sequence
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple


class Section(NamedTuple):
    """Consecutive layers: `repeats` times a period, which consists of runs of like layers."""

    start: int
    repeats: int
    counts: tuple[int, ...]
    """The layers of each run in one period."""

    @property
    def span(self) -> range:
        return range(self.start, self.start + self.repeats * sum(self.counts))

    def layers_of_runs(self) -> list[tuple[int, ...]]:
        """For each run, its layers in all periods."""
        starts = self.span[:: sum(self.counts)]
        bounds = pairwise(accumulate(self.counts, initial=0))
        return [tuple(start + at for start in starts for at in range(*bound)) for bound in bounds]


def find_sections(kinds: Sequence[Hashable], start: int = 0) -> list[Section]:
    """The sections with the fewest runs in all. `start` is the number of the first layer."""
    numbers = {kind: number for number, kind in enumerate(dict.fromkeys(kinds))}
    layers = [numbers[kind] for kind in kinds]
    best: dict[int, list[Section]] = {len(layers): []}
    for first in reversed(range(len(layers))):
        options = [[Section(start + first, 1, (1,)), *best[first + 1]]]
        for size in range(1, (len(layers) - first) // 2 + 1):
            period, end = layers[first : first + size], first + 2 * size
            while layers[end - size : end] == period:
                counts = tuple(len(list(run)) for _, run in groupby(period))
                options.append([Section(start + first, (end - first) // size, counts), *best[end]])
                end += size
        best[first] = min(options, key=_compile_cost)
    return best[0]


def _compile_cost(sections: list[Section]) -> tuple[int, int, int]:
    """Each run is compiled once, so fewer are better. Ties go to more repeats, which suit pipeline stages."""
    return sum(len(section.counts) for section in sections), len(sections), -max(s.repeats for s in sections)
