"""What a merge method is, the operands that it gets for each tensor, and the arithmetic that methods share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

Values = dict[str, Any]
# Arithmetic runs on pieces that stay in the processor's cache, and a large tensor needs no large temporaries.
_BLOCK_VALUES = 2**16


@dataclass(frozen=True)
class Operands:
    """One tensor's inputs, which have one shape and dtype, and its parameters."""

    base: Any
    """The base's array, or None if the method or the file has no base."""
    models: list[np.ndarray]
    """The other models' arrays."""
    per_model: list[Values]
    shared: Values
    seed: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype:
        return self.models[0].dtype

    @property
    def weights(self) -> list[float]:
        return [values["weight"] for values in self.per_model]

    def rounded(self, value: ArrayLike) -> np.ndarray:
        """Round to the inputs' dtype, and widen again."""
        return wide(np.asarray(value).astype(self.dtype, copy=False))

    def deltas(self) -> list[np.ndarray]:
        """Return each model minus the base, or the model itself if there is no base."""
        models = map(wide, self.models)
        return list(models) if self.base is None else [self.rounded(model - wide(self.base)) for model in models]

    def with_base(self, delta: np.ndarray) -> np.ndarray:
        return delta if self.base is None else wide(self.base) + delta


class ParameterError(Exception):
    """A parameter's value is invalid. `model` is the index of the input that it belongs to, if any."""

    def __init__(self, parameter: str, model: int | None, message: str) -> None:
        super().__init__(message)
        self.parameter, self.model = parameter, model


@dataclass(frozen=True)
class Method:
    merge: Callable[[Operands], np.ndarray]
    base: Literal["required", "optional", "ordinary"]
    """With `ordinary`, a listed base is an input like any other."""
    per_model: Mapping[str, Any] = field(default_factory=dict)
    shared: Mapping[str, Any] = field(default_factory=dict)
    """Like `per_model`, it maps parameter names to their defaults."""
    fewest: int = 1
    most: int | None = None
    """Like `fewest`, it counts the inputs other than the base."""
    check: Callable[[Sequence[Values], Values], None] = lambda per_model, shared: None
    """Raises `ParameterError` before any tensor is read."""
    widens: bool = False
    """Whether the result stays in float32 when the inputs are narrower."""


def wide(array: np.ndarray) -> np.ndarray:
    """Convert to float32, unless the dtype is at least that wide."""
    return array.astype(np.float32) if array.itemsize < 4 else array


def blocks(array: np.ndarray) -> Iterator[slice]:
    """Yield slices of whole rows. A vector is one row."""
    rows = len(array) if array.ndim == 1 else _BLOCK_VALUES * len(array) // max(array.size, 1)
    return (slice(start, start + max(rows, 1)) for start in range(0, len(array), max(rows, 1)))


def blockwise(function: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
    """Apply an elementwise function to wide values, and round its result to the first array's type."""
    result = np.empty_like(arrays[0])
    for block in blocks(result):
        result[block] = function(*(wide(array[block]) for array in arrays))
    return result


def dot(a: np.ndarray, b: np.ndarray) -> float:
    """Sum in a fixed order. BLAS's order, and so its last bits, would depend on the number of threads."""
    return sum(float((wide(a[block]) * wide(b[block])).sum()) for block in blocks(a))


def norm(array: np.ndarray) -> float:
    return dot(array, array) ** 0.5


def weighted_sum(weights: Sequence[object], arrays: Sequence[np.ndarray]) -> np.ndarray:
    total = weights[0] * arrays[0]
    for weight, array in zip(weights[1:], arrays[1:], strict=True):
        total += weight * array
    return total


def require_weight_sum(per_model: Sequence[Values], switch: str) -> None:
    if abs(sum(values["weight"] for values in per_model)) < 1e-12:
        message = f"and the other weights sum to zero, but the method divides by that unless {switch} is false"
        raise ParameterError("weight", 0, message)


def magnitudes(array: np.ndarray) -> np.ndarray:
    """Return unsigned integers that sort like the absolute values. They compare quickly for any float type."""
    bits = array.view(f"u{array.itemsize}")
    return bits & (np.iinfo(bits.dtype).max >> 1)


def largest(array: np.ndarray, count: int) -> np.ndarray:
    """Return a mask of exactly the `count` largest magnitudes, without sorting. Among equals, the first win."""
    if count <= 0 or count >= array.size:
        return np.full(array.shape, count > 0)
    ordered = magnitudes(array).ravel()
    ordered.partition(array.size - count)
    threshold = ordered[array.size - count]
    equals_wanted = np.count_nonzero(ordered[array.size - count :] == threshold)
    del ordered
    mask = np.empty(array.shape, bool)
    for block in blocks(array):
        sizes = magnitudes(array[block])
        mask[block] = sizes > threshold
        if equals_wanted:
            equals = np.flatnonzero(sizes == threshold)[:equals_wanted]
            mask[block].put(equals, True)
            equals_wanted -= len(equals)
    return mask


def by_chance(array: np.ndarray, chance: float, random: np.random.Generator) -> np.ndarray:
    mask = np.empty(array.shape, bool)
    for block in blocks(array):
        mask[block] = _draw(random, mask[block].shape, np.asarray(chance))
    return mask


def by_rank(array: np.ndarray, chances: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Keep each element with the chance of its rank along the last axis, the smallest magnitude first."""
    length = array.shape[-1]
    rows = array.reshape(-1, length)
    # With its place in the low bits of each magnitude, one sort of integers does the work of a far slower argsort.
    key, shift = (np.uint32, 16) if array.itemsize == 2 and length <= 2**16 else (np.uint64, 32)
    mask = np.empty(rows.shape, bool)
    for block in blocks(rows):
        values = rows[block] if array.itemsize < 8 else rows[block].astype(np.float32)
        keys: np.ndarray = magnitudes(values).astype(key)
        keys <<= shift
        keys |= np.arange(length, dtype=key)
        keys.sort()
        places = (keys & (2**shift - 1)).astype(np.intp)
        places += np.arange(0, keys.size, length)[:, None]
        mask[block].ravel()[places.ravel()] = _draw(random, keys.shape, chances).ravel()
    return mask.reshape(array.shape)


def _draw(random: np.random.Generator, shape: tuple[int, ...], chances: np.ndarray) -> np.ndarray:
    count = int(np.prod(shape))
    draws = random.bit_generator.random_raw((count + 1) // 2).view(np.uint32)[:count].reshape(shape)
    return draws < (chances * 2**32).astype(np.uint32)
