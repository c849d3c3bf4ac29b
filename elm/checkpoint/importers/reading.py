"""Parts of packed tensors, and the codes in their words and bytes."""

import numpy as np

from elm.checkpoint.source import TensorSource
from elm.errors import CheckpointError


def present(source: TensorSource, *tensors: str) -> list[str]:
    return [tensor for tensor in tensors if tensor in source.tensors]


def gather(source: TensorSource, tensor: str, *places: np.ndarray) -> np.ndarray:
    """The outer product of rising `places` on each axis. Only the box around them is read."""
    box = source.read(tensor, tuple(slice(int(each[0]), int(each[-1]) + 1) for each in places))
    return box[np.ix_(*(each - each[0] for each in places))]


def numbers(span: slice) -> np.ndarray:
    return np.arange(span.start, span.stop, span.step)


def clipped(span: slice, size: int) -> slice:
    return slice(span.start, min(span.stop, size))


def words_of(span: slice, count: int) -> tuple[slice, slice]:
    """Of `count` 32-bit words, those that hold a span of bytes, and where the span lies in their bytes."""
    words = clipped(slice(span.start // 4, -(-span.stop // 4)), count)
    return words, slice(span.start % 4, span.stop - 4 * words.start)


def field_of(words: np.ndarray, place: np.ndarray, bits: int) -> np.ndarray:
    """The code at `place` in each 32-bit word, counted from its lowest bits."""
    return (words.view(np.uint32) >> (place * bits).astype(np.uint32)).astype(np.uint8) & (2**bits - 1)


def signed(codes: np.ndarray, bits: int) -> np.ndarray:
    """Tools count codes up from the lowest level. At 8 bits, elm's are signed bytes."""
    return codes ^ 128 if bits == 8 else codes


def by_group(source: TensorSource, tensor: str, group_size: int) -> np.ndarray:
    """The columns in the order of their groups, where `tensor` holds each column's group."""
    groups = source.read(tensor)
    order = np.argsort(groups, kind="stable").astype(np.int32)
    if not np.array_equal(groups[order], np.arange(len(groups)) // group_size):
        raise CheckpointError(f"{source.name} is damaged: {tensor} does not make groups of {group_size} columns.")
    return order


def take_codes(codes: np.ndarray, columns: np.ndarray, bits: int) -> np.ndarray:
    """Those columns of rows of packed codes, packed again."""
    per_byte = 8 // bits
    taken = np.zeros((len(codes), -(-len(columns) // per_byte)), np.uint8)
    for place in range(per_byte):
        byte, within = np.divmod(columns[place::per_byte], per_byte)
        taken[:, : len(byte)] |= (codes[:, byte] >> (within * bits).astype(np.uint8) & (2**bits - 1)) << place * bits
    return taken
