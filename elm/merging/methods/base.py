"""What a merge method is, and what it is handed for each tensor."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

Values = dict[str, Any]
# Arithmetic runs on pieces that stay in the processor's cache, and a large tensor needs no large temporaries.
_BLOCK_VALUES = 2**16


@dataclass(frozen=True)
class Operands:
    """Arrays of one shape and type."""

    base: Any
    """None where the method or the file has no base."""
    models: list[np.ndarray]
    """Without the base."""
    each: list[Values]
    """The per-model parameters."""
    shared: Values
    seed: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype:
        return self.models[0].dtype

    @property
    def weights(self) -> list[float]:
        return [values["weight"] for values in self.each]

    def rounded(self, value: Any) -> np.ndarray:
        """Round to the inputs' dtype, and widen again."""
        return wide(np.asarray(value).astype(self.dtype, copy=False))

    def deltas(self) -> list[np.ndarray]:
        """Each model less the base, or the model itself if there is none."""
        return [
            wide(model) if self.base is None else self.rounded(wide(model) - wide(self.base)) for model in self.models
        ]

    def with_base(self, delta: np.ndarray) -> np.ndarray:
        return delta if self.base is None else wide(self.base) + delta


class Refusal(Exception):
    """A parameter's value cannot work. `model` is the place of the input that it belongs to, if it has one."""

    def __init__(self, parameter: str, model: int | None, message: str) -> None:
        super().__init__(message)
        self.parameter, self.model = parameter, model


@dataclass(frozen=True)
class Method:
    merge: Callable[[Operands], np.ndarray]
    base: Literal["required", "optional", "ordinary"]
    """`ordinary`: a listed base is an input like any other."""
    per_model: Mapping[str, Any] = field(default_factory=dict)
    shared: Mapping[str, Any] = field(default_factory=dict)
    """Both map parameters to their defaults."""
    fewest: int = 1
    most: int | None = None
    """Both count the inputs other than the base."""
    check: Callable[[Sequence[Values], Values], None] = lambda each, shared: None
    """Raises a `Refusal`, before any tensor is read."""
    widens: bool = False
    """The result stays in float32, though the inputs' type is narrower."""


def wide(array: np.ndarray) -> np.ndarray:
    """In float32 at least."""
    return array.astype(np.float32) if array.itemsize < 4 else array


def blocks(array: np.ndarray) -> Iterator[slice]:
    """Runs of whole rows. A vector is one row."""
    rows = len(array) if array.ndim == 1 else _BLOCK_VALUES * len(array) // max(array.size, 1)
    return (slice(start, start + max(rows, 1)) for start in range(0, len(array), max(rows, 1)))


def blockwise(function: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
    """Apply an elementwise function to wide values, and round its result to the first array's type."""
    result = np.empty_like(arrays[0])
    for block in blocks(result):
        result[block] = function(*(wide(array[block]) for array in arrays))
    return result


def dot(a: np.ndarray, b: np.ndarray) -> float:
    """Summed in a fixed order. BLAS's order, and so its last bits, would depend on the count of threads."""
    return sum(float((wide(a[block]) * wide(b[block])).sum()) for block in blocks(a))


def norm(array: np.ndarray) -> float:
    return dot(array, array) ** 0.5


def weighted_sum(weights: Sequence[Any], arrays: Sequence[np.ndarray]) -> np.ndarray:
    total = weights[0] * arrays[0]
    for weight, array in zip(weights[1:], arrays[1:], strict=True):
        total += weight * array
    return total


def require_weight_sum(each: Sequence[Values], switch: str) -> None:
    if abs(sum(values["weight"] for values in each)) < 1e-12:
        raise Refusal(
            "weight", 0, f"and the other weights sum to zero, and the method divides by that unless {switch} is false"
        )
