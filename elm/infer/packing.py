"""Texts side by side in rows, so that an embedder computes next to no padding."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from elm.data.packing import pack
from elm.infer.inputs import Encoded
from elm.layers.inputs import Inputs
from elm.models.base import rounded_up

SHORTEST_TEXT = 8
"""A shorter one takes this much room, which bounds the texts in a row."""
_SHORTEST_FULL_ROW = 128


def packed_batches(
    inputs: Sequence[Encoded], max_rows: int, max_tokens: int
) -> Iterator[tuple[Inputs, list[np.ndarray]]]:
    """Each batch, and for each of its rows the inputs that are its segments."""
    lengths = np.array([max(len(each.ids), SHORTEST_TEXT) for each in inputs])
    length = rounded_up(int(max(lengths.max(), min(lengths.sum(), _SHORTEST_FULL_ROW, max_tokens))))
    members, bounds = pack(lengths, length)
    rows, size = np.split(members, bounds[1:-1]), max(min(max_tokens // length, max_rows), 1)
    size = 1 << (size.bit_length() - 1)
    for start in range(0, len(rows), size):
        yield _batch(inputs, rows[start : start + size], length), rows[start : start + size]


def _batch(inputs: Sequence[Encoded], rows: list[np.ndarray], length: int) -> Inputs:
    arrays: Any = np.zeros((4, 1 << (len(rows) - 1).bit_length(), length), np.int32)
    ids, positions, segment_ids, token_types = arrays
    for row, members in enumerate(rows):
        start = 0
        for segment, text in enumerate((inputs[at] for at in members), 1):
            place = row, slice(start, start + len(text.ids))
            ids[place] = text.ids
            positions[place] = np.arange(len(text.ids))
            segment_ids[place] = segment
            token_types[place] = text.types or 0
            start += len(text.ids)
    return Inputs(ids, positions, segment_ids, token_types)
