"""Methods in which each element of the result depends on that element of the inputs alone."""

from collections.abc import Sequence

import numpy as np

from elm.merging.methods.base import Method, Operands, Values, blockwise, require_weight_sum, weighted_sum
from elm.merging.recipe import REQUIRED


def passthrough(operands: Operands) -> np.ndarray:
    (model,), scale = operands.models, operands.each[0]["scale"]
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


def _check_linear(each: Sequence[Values], shared: Values) -> None:
    if shared["normalize"]:
        require_weight_sum(each, "normalize")


METHODS = {
    "passthrough": Method(passthrough, "ordinary", {"scale": 1.0}, most=1),
    "linear": Method(linear, "ordinary", {"weight": REQUIRED}, {"normalize": True}, check=_check_linear),
    "nearswap": Method(nearswap, "required", shared={"t": REQUIRED}, most=1),
}
