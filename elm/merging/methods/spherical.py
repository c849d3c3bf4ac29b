"""Methods that interpolate directions on the sphere."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from elm.errors import CheckpointError
from elm.merging.methods.base import (
    Method,
    Operands,
    Values,
    blockwise,
    dot,
    norm,
    require_weight_sum,
    weighted_sum,
    wide,
)
from elm.merging.recipe import REQUIRED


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


def _arc_shares(t: float, cosine: Any, straight: Any) -> list[np.ndarray]:
    """How much of each end makes the point at `t` on the arc, or on the line where `straight`."""
    angle = np.arccos(np.where(straight, 0, cosine))
    return [np.where(straight, part, np.sin(part * angle) / np.sin(angle)) for part in (1 - t, t)]


def _check_multislerp(each: Sequence[Values], shared: Values) -> None:
    if shared["normalize_weights"] and len(each) > 1:
        require_weight_sum(each, "normalize_weights")


_WEIGHT = {"weight": REQUIRED}
METHODS = {
    "slerp": Method(slerp, "required", shared={"t": REQUIRED}, most=1),
    "nuslerp": Method(nuslerp, "optional", _WEIGHT, {"nuslerp_flatten": True, "nuslerp_row_wise": False}, 2, 2),
    "multislerp": Method(
        multislerp, "optional", _WEIGHT, {"normalize_weights": True, "eps": 1e-8}, check=_check_multislerp
    ),
    "karcher": Method(karcher, "ordinary", shared={"max_iter": 10, "tol": 1e-5}),
}
