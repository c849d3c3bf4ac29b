"""Choosing elements by their magnitude, without sorting the tensor."""

import numpy as np

from elm.merging.methods.base import blocks


def magnitudes(array: np.ndarray) -> np.ndarray:
    """Unsigned integers in the order of the absolute values. They compare quickly whatever the float's type."""
    bits = array.view(f"u{array.itemsize}")
    return bits & (np.iinfo(bits.dtype).max >> 1)


def largest(array: np.ndarray, count: int) -> np.ndarray:
    """A mask of exactly `count` elements of the largest magnitude. Among equals, the first win."""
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
