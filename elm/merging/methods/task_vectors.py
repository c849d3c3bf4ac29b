"""Task arithmetic, TIES, DARE, DELLA and breadcrumbs: prune each model's change to the base, and add them up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from elm.merging.methods.base import Method, Operands, Refusal, Values, blocks, blockwise, weighted_sum, wide
from elm.merging.methods.selection import by_chance, by_rank, largest, magnitudes
from elm.merging.recipe import REQUIRED

Pruning = Callable[[np.ndarray, Values, np.random.Generator], np.ndarray]
"""From a change and its parameters to the mask of what stays."""


def top(delta: np.ndarray, values: Values, _: np.random.Generator) -> np.ndarray:
    return largest(delta, max(1, int(values["density"] * delta.size)))


def band(delta: np.ndarray, values: Values, _: np.random.Generator) -> np.ndarray:
    kept = int(values["density"] * delta.size)
    outliers = min(int(values["gamma"] * delta.size), delta.size - kept)
    return largest(delta, kept + outliers) & ~largest(delta, outliers)


def uniform(delta: np.ndarray, values: Values, random: np.random.Generator) -> np.ndarray:
    return by_chance(delta, values["density"], random)


def ranked(delta: np.ndarray, values: Values, random: np.random.Generator) -> np.ndarray:
    axis = min(1, delta.ndim - 1)
    length = delta.shape[axis]
    chances = values["density"] + values["epsilon"] * (np.linspace(-1, 1, length) if length > 1 else np.zeros(1))
    return by_rank(delta.swapaxes(axis, -1), chances, random).swapaxes(axis, -1)


@dataclass(frozen=True)
class Change:
    """One model's pruned difference from the base."""

    delta: np.ndarray
    rescaling: float
    weight: float


def merge(operands: Operands, pruning: Pruning | None, votes: bool) -> np.ndarray:
    changes = [
        _change(operands, at, pruning)
        for at, values in enumerate(operands.each)
        if values["weight"] != 0 and values.get("density") != 0
    ]
    if not changes:
        return operands.base
    rounded, shared = operands.rounded, operands.shared
    total = float(rounded(rounded(operands.weights).sum()))

    def scaled(array: np.ndarray, factor: float) -> np.ndarray:
        return array if factor == 1 else rounded(array * factor)

    def combine(base: np.ndarray, *deltas: np.ndarray) -> np.ndarray:
        terms = [scaled(scaled(delta, one.rescaling), one.weight) for delta, one in zip(deltas, changes, strict=True)]
        divisor = total if abs(total) >= 1e-8 else 1.0
        if len(terms) == 1:
            # A lone change wins every vote.
            mixed, divisor = terms[0], changes[0].weight if votes else divisor
        elif votes:
            agreeing = agreement(terms)
            mixed = rounded(weighted_sum(agreeing, terms))
            sums = rounded(weighted_sum([base.dtype.type(one.weight) for one in changes], agreeing))
            mixed = rounded(mixed / (sums + (sums == 0))) if shared["normalize"] else mixed
            divisor = 1.0
        else:
            mixed = rounded(sum(terms[1:], terms[0]))
        if shared["normalize"] and divisor != 1:
            mixed = rounded(mixed / divisor)
        return base + scaled(mixed, shared["lambda"])

    return blockwise(combine, operands.base, *(change.delta for change in changes))


def agreement(terms: Sequence[np.ndarray]) -> list[np.ndarray]:
    """For each term, where it has the sign of their sum."""
    positive = sum(terms[1:], terms[0]) >= 0
    return [((term > 0) == positive) & (term != 0) for term in terms]


def _change(operands: Operands, at: int, pruning: Pruning | None) -> Change:
    values, rounded = operands.each[at], operands.rounded
    delta, rescaling = blockwise(np.subtract, operands.models[at], operands.base), 1.0
    if pruning and values["density"] < 1:
        mask = pruning(delta, values, np.random.default_rng([*operands.seed, at]))
        before = _absolute_sum(delta) if operands.shared["rescale"] else 0
        bits = delta.view(f"u{delta.itemsize}")
        bits *= mask
        if before >= 1e-7 and (after := _absolute_sum(delta)) >= 1e-7:
            rescaling = float(rounded(before / after))
    return Change(delta, rescaling, float(rounded(values["weight"])))


def _absolute_sum(array: np.ndarray) -> float:
    return sum(float(wide(magnitudes(array[block]).view(array.dtype)).sum()) for block in blocks(array))


def _check(each: Sequence[Values], _: Values) -> None:
    for at, values in enumerate(each):
        for name in ("density", "gamma"):
            if values.get(name, 0) < 0:
                raise Refusal(name, at, f"is {values[name]:g}, and must not be negative")
        density, epsilon = values.get("density", 1), abs(values.get("epsilon", 0))
        if 0 < density < 1 and not (density - epsilon > 0 and density + epsilon < 1):
            limit = min(density, 1 - density)
            raise Refusal("epsilon", at, f"is {epsilon:g}, and at density {density:g} it must be below {limit:g}")


def _method(pruning: Pruning | None, *, votes: bool, normalize: bool, rescale: bool = False, **own: float) -> Method:
    per_model = {"weight": REQUIRED, **({"density": 1.0} if pruning else {}), **own}
    shared = {"normalize": normalize, "lambda": 1.0, **({"rescale": rescale} if pruning else {})}
    return Method(partial(merge, pruning=pruning, votes=votes), "required", per_model, shared, check=_check)


METHODS = {
    "task_arithmetic": _method(None, votes=False, normalize=False),
    "ties": _method(top, votes=True, normalize=True),
    "dare_linear": _method(uniform, votes=False, normalize=False, rescale=True),
    "dare_ties": _method(uniform, votes=True, normalize=False, rescale=True),
    "della": _method(ranked, votes=True, normalize=True, rescale=True, epsilon=0.15),
    "della_linear": _method(ranked, votes=False, normalize=False, rescale=True, epsilon=0.15),
    "breadcrumbs": _method(band, votes=False, normalize=False, gamma=0.01),
    "breadcrumbs_ties": _method(band, votes=True, normalize=False, gamma=0.01),
}
