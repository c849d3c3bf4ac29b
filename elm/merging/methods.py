"""The merge methods, under mergekit's names. To add one, write a function of `Operands` and list it in `METHODS`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations

import numpy as np
from numpy.typing import ArrayLike

from elm.errors import CheckpointError
from elm.merging.operands import (
    Method,
    Operands,
    ParameterError,
    Values,
    blocks,
    blockwise,
    by_chance,
    by_rank,
    dot,
    largest,
    magnitudes,
    norm,
    require_weight_sum,
    weighted_sum,
    wide,
)
from elm.merging.recipe import REQUIRED

Pruning = Callable[[np.ndarray, Values, np.random.Generator], np.ndarray]
"""Takes a delta and its model's parameters, and returns the mask of the elements to keep."""

_WEIGHT = {"weight": REQUIRED}


def passthrough(operands: Operands) -> np.ndarray:
    (model,), scale = operands.models, operands.per_model[0]["scale"]
    return model if scale == 1 else blockwise(lambda values: values * scale, model)


def linear(operands: Operands) -> np.ndarray:
    weights = operands.weights
    if not operands.shared["normalize"] or sum(weights) == 1:
        return blockwise(lambda *models: weighted_sum(weights, models), *operands.models)
    return blockwise(lambda *models: weighted_sum(weights, models) / sum(weights), *operands.models)


def nearswap(operands: Operands) -> np.ndarray:
    def swap(model: np.ndarray, base: np.ndarray) -> np.ndarray:
        share = (operands.shared["t"] / np.maximum(np.abs(model - base), 1e-6)).clip(0, 1)
        return share * model + (1 - share) * base

    return blockwise(swap, operands.models[0], operands.base)


def _check_linear(per_model: Sequence[Values], shared: Values) -> None:
    if shared["normalize"]:
        require_weight_sum(per_model, "normalize")


def slerp(operands: Operands) -> np.ndarray:
    pair, t = (operands.base, operands.models[0]), operands.shared["t"]
    cosine = dot(*pair) / math.prod(size if size > 1e-8 else 1 for size in map(norm, pair))
    shares = [float(share) for share in _arc_shares(t, np.float64(cosine), abs(cosine) > 0.9995)]
    return blockwise(lambda *values: weighted_sum(shares, values), *pair)


def nuslerp(operands: Operands) -> np.ndarray:
    (u, v), total = operands.deltas(), sum(operands.weights)
    t = operands.weights[1] / total if abs(total) >= 1e-6 else 0.5
    axis = None if operands.shared["nuslerp_flatten"] else 0 if operands.shared["nuslerp_row_wise"] else -1
    uu, vv, uv = ((a * b).sum(axis, np.float64, keepdims=True) for a, b in ((u, u), (v, v), (u, v)))
    cosine = (uv / np.maximum(uu**0.5, 1e-7) / np.maximum(vv**0.5, 1e-7)).clip(-1, 1)
    shares = _arc_shares(t, cosine, 1 - cosine**2 <= 1e-16)
    return operands.with_base(weighted_sum([share.astype(u.dtype) for share in shares], (u, v)))


def multislerp(operands: Operands) -> np.ndarray:
    if len(operands.models) == 1:
        return operands.models[0]
    points, weights, eps = operands.deltas(), operands.weights, operands.shared["eps"]
    if operands.shared["normalize_weights"]:
        weights = [weight / sum(weights) for weight in weights]
    sizes = [norm(point) for point in points]
    mean = weighted_sum([weight / ((size + eps) or 1) for weight, size in zip(weights, sizes, strict=True)], points)
    if (length := norm(mean)) < eps or length == 0:
        if len(points) > 2 and any(sizes):
            raise CheckpointError("its weighted directions cancel, so they have no mean. Change the weights.")
        return operands.with_base(weighted_sum(weights, points))
    # The mean's own tangents sum to zero, so no step is left to take from it.
    return operands.with_base(mean * (sum(weight * size for weight, size in zip(weights, sizes, strict=True)) / length))


def karcher(operands: Operands) -> np.ndarray:
    tolerance, sizes = operands.shared["tol"], [norm(model) for model in operands.models]
    units = [wide(model) / size for model, size in zip(operands.models, sizes, strict=True) if size > tolerance]
    if not units:
        return np.zeros_like(operands.models[0])
    mean = weighted_sum([1 / len(units)] * len(units), units)
    mean = mean / size if (size := norm(mean)) >= tolerance and size else units[0]
    for _ in range(int(operands.shared["max_iter"])):
        tangent = np.zeros_like(mean)
        for unit in units:
            if (angle := math.acos(min(max(dot(mean, unit), -1), 1))) >= tolerance and angle:
                tangent += angle / math.sin(angle) / len(units) * (unit - mean * math.cos(angle))
        if (step := norm(tangent)) < tolerance or not step:
            break
        mean = mean * math.cos(step) + tangent * (math.sin(step) / step)
        mean /= norm(mean)
    return mean * (sum(sizes) / len(sizes))


def _arc_shares(t: float, cosine: ArrayLike, straight: ArrayLike) -> list[np.ndarray]:
    """Return the weights of both ends for the point at `t` on the arc, or on the line where `straight`."""
    angle = np.arccos(np.where(straight, 0, cosine))
    return [np.where(straight, part, np.sin(part * angle) / np.sin(angle)) for part in (1 - t, t)]


def _check_multislerp(per_model: Sequence[Values], shared: Values) -> None:
    if shared["normalize_weights"] and len(per_model) > 1:
        require_weight_sum(per_model, "normalize_weights")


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


def task_vectors(operands: Operands, pruning: Pruning | None, votes: bool) -> np.ndarray:
    """Task arithmetic, TIES, DARE, DELLA and breadcrumbs: prune each model's delta, and add them to the base."""
    changes = [
        _change(operands, index, pruning)
        for index, values in enumerate(operands.per_model)
        if values["weight"] != 0 and values.get("density") != 0
    ]
    if not changes:
        return operands.base
    rounded, shared = operands.rounded, operands.shared
    total = float(rounded(rounded(operands.weights).sum()))

    def scaled(array: np.ndarray, factor: float) -> np.ndarray:
        return array if factor == 1 else rounded(array * factor)

    def combine(base: np.ndarray, *deltas: np.ndarray) -> np.ndarray:
        pairs = zip(deltas, changes, strict=True)
        terms = [scaled(scaled(delta, change.rescaling), change.weight) for delta, change in pairs]
        divisor = total if abs(total) >= 1e-8 else 1.0
        if len(terms) == 1:
            # A lone change wins every vote.
            mixed, divisor = terms[0], changes[0].weight if votes else divisor
        elif votes:
            agreeing = agreement(terms)
            mixed = rounded(weighted_sum(agreeing, terms))
            sums = rounded(weighted_sum([base.dtype.type(change.weight) for change in changes], agreeing))
            mixed = rounded(mixed / (sums + (sums == 0))) if shared["normalize"] else mixed
            divisor = 1.0
        else:
            mixed = rounded(sum(terms[1:], terms[0]))
        if shared["normalize"] and divisor != 1:
            mixed = rounded(mixed / divisor)
        return base + scaled(mixed, shared["lambda"])

    return blockwise(combine, operands.base, *(change.delta for change in changes))


def agreement(terms: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return, for each term, the mask of where it has the sign of their sum."""
    positive = sum(terms[1:], terms[0]) >= 0
    return [((term > 0) == positive) & (term != 0) for term in terms]


def _change(operands: Operands, index: int, pruning: Pruning | None) -> Change:
    values, rounded = operands.per_model[index], operands.rounded
    delta, rescaling = blockwise(np.subtract, operands.models[index], operands.base), 1.0
    if pruning and values["density"] < 1:
        mask = pruning(delta, values, np.random.default_rng([*operands.seed, index]))
        before = _absolute_sum(delta) if operands.shared["rescale"] else 0
        bits = delta.view(f"u{delta.itemsize}")
        bits *= mask
        if before >= 1e-7 and (after := _absolute_sum(delta)) >= 1e-7:
            rescaling = float(rounded(before / after))
    return Change(delta, rescaling, float(rounded(values["weight"])))


def _absolute_sum(array: np.ndarray) -> float:
    return sum(float(wide(magnitudes(array[block]).view(array.dtype)).sum()) for block in blocks(array))


def _check_pruning(per_model: Sequence[Values], _: Values) -> None:
    for index, values in enumerate(per_model):
        for name in ("density", "gamma"):
            if values.get(name, 0) < 0:
                raise ParameterError(name, index, f"is {values[name]:g}, but must not be negative")
        density, epsilon = values.get("density", 1), abs(values.get("epsilon", 0))
        if 0 < density < 1 and not (density - epsilon > 0 and density + epsilon < 1):
            limit = min(density, 1 - density)
            raise ParameterError(
                "epsilon", index, f"is {epsilon:g}, but at density {density:g} it must be below {limit:g}"
            )


def _pruned(pruning: Pruning | None, *, votes: bool, normalize: bool, rescale: bool = False, **extra: float) -> Method:
    per_model = {"weight": REQUIRED, **({"density": 1.0} if pruning else {}), **extra}
    shared = {"normalize": normalize, "lambda": 1.0, **({"rescale": rescale} if pruning else {})}
    merge = partial(task_vectors, pruning=pruning, votes=votes)
    return Method(merge, "required", per_model, shared, check=_check_pruning)


def model_stock(operands: Operands) -> np.ndarray:
    deltas, axis = operands.deltas(), -1 if operands.shared["filter_wise"] else None

    def inner(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return (a * b).sum(axis, np.float64, keepdims=True)

    sized = [(delta, inner(delta, delta) ** 0.5) for delta in deltas]
    cosines = [(inner(a, b) / np.maximum(m * n, 1e-6)).clip(-1, 1) for (a, m), (b, n) in combinations(sized, 2)]
    cosine, count = np.mean(cosines, axis=0), len(deltas)
    below = 1 + (count - 1) * cosine
    t = np.divide(count * cosine, below, out=np.zeros_like(below), where=np.abs(below) >= 1e-6)
    return operands.with_base(weighted_sum([(t / count).astype(deltas[0].dtype)] * count, deltas))


def sce(operands: Operands) -> np.ndarray:
    deltas = operands.deltas()
    if (share := operands.shared["select_topk"]) < 1:
        variance = blockwise(lambda *values: np.var(values, axis=0), *deltas)
        selected = largest(variance, int(np.float32(share) * np.float32(np.count_nonzero(variance))))
        for delta in deltas:
            delta *= selected
    powers = [dot(delta, delta) / delta.size for delta in deltas]
    shares = [power / sum(powers) if sum(powers) >= 1e-6 else 1 / len(powers) for power in powers]

    def combine(base: np.ndarray, *values: np.ndarray) -> np.ndarray:
        weights = [base.dtype.type(share) * agrees for share, agrees in zip(shares, agreement(values), strict=True)]
        return base + weighted_sum(weights, values) / np.maximum(sum(weights), 1e-6)

    return blockwise(combine, operands.base, *deltas)


def arcee_fusion(operands: Operands) -> np.ndarray:
    (delta,), base = operands.deltas(), operands.base
    scores = np.abs(delta)
    for block in blocks(base):
        p, q = _softmax(operands.models[0][block]) + 1e-8, _softmax(base[block]) + 1e-8
        scores[block] *= (p * np.log(p / q)).sum(-1, keepdims=True)
    ranks = [int(share * (scores.size - 1)) for share in (0.25, 0.5, 0.75)]
    low, median, high = np.partition(scores, ranks, axis=None)[ranks]
    delta *= scores >= median + 1.5 * (high - low)
    return operands.with_base(delta)


def _softmax(rows: np.ndarray) -> np.ndarray:
    exact = wide(rows).astype(np.float64)
    powers = np.exp(exact - exact.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


METHODS = {
    "passthrough": Method(passthrough, "ordinary", {"scale": 1.0}, most=1),
    "linear": Method(linear, "ordinary", _WEIGHT, {"normalize": True}, check=_check_linear),
    "nearswap": Method(nearswap, "required", shared={"t": REQUIRED}, most=1),
    "slerp": Method(slerp, "required", shared={"t": REQUIRED}, most=1),
    "nuslerp": Method(nuslerp, "optional", _WEIGHT, {"nuslerp_flatten": True, "nuslerp_row_wise": False}, 2, 2),
    "multislerp": Method(
        multislerp, "optional", _WEIGHT, {"normalize_weights": True, "eps": 1e-8}, check=_check_multislerp
    ),
    "karcher": Method(karcher, "ordinary", shared={"max_iter": 10, "tol": 1e-5}),
    "task_arithmetic": _pruned(None, votes=False, normalize=False),
    "ties": _pruned(top, votes=True, normalize=True),
    "dare_linear": _pruned(uniform, votes=False, normalize=False, rescale=True),
    "dare_ties": _pruned(uniform, votes=True, normalize=False, rescale=True),
    "della": _pruned(ranked, votes=True, normalize=True, rescale=True, epsilon=0.15),
    "della_linear": _pruned(ranked, votes=False, normalize=False, rescale=True, epsilon=0.15),
    "breadcrumbs": _pruned(band, votes=False, normalize=False, gamma=0.01),
    "breadcrumbs_ties": _pruned(band, votes=True, normalize=False, gamma=0.01),
    "model_stock": Method(model_stock, "required", shared={"filter_wise": False}, fewest=2),
    "sce": Method(sce, "required", shared={"select_topk": 1.0}),
    "arcee_fusion": Method(arcee_fusion, "required", most=1, widens=True),
}
