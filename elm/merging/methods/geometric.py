"""Methods that derive their own weights from the models' changes: Model Stock, SCE and Arcee Fusion."""

from itertools import combinations

import numpy as np

from elm.merging.methods.base import Method, Operands, blocks, blockwise, dot, weighted_sum, wide
from elm.merging.methods.selection import largest
from elm.merging.methods.task_vectors import agreement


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
    "model_stock": Method(model_stock, "required", shared={"filter_wise": False}, fewest=2),
    "sce": Method(sce, "required", shared={"select_topk": 1.0}),
    "arcee_fusion": Method(arcee_fusion, "required", most=1, widens=True),
}
