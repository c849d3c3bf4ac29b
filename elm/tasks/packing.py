"""Prediction with several inputs in each row, so that almost no padding is computed."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from elm.data.batches import pack
from elm.layers.inputs import Inputs
from elm.models.base import rounded_up
from elm.tasks.inputs import Encoded
from elm.tasks.predictor import Predictor

SHORTEST_TEXT = 8
"""A shorter text still takes this many positions, which bounds the number of texts in a row."""
_SHORTEST_FULL_ROW = 128


class PackedPredictor(Predictor):
    """`_forward` gives an output for each segment that a row could hold, or with `by_token` for each token."""

    by_token = False

    def _by_index(self, inputs: Sequence[Encoded]) -> dict[int, np.ndarray]:
        outputs: dict[int, np.ndarray] = {}
        for batch, rows in packed_batches(inputs, self._rows, self._tokens):
            for indices, row, segment_ids in zip(rows, self._forward(batch), batch.segment_ids, strict=False):
                for place, index in enumerate(indices.tolist()):
                    outputs[index] = row[segment_ids == place + 1 if self.by_token else place].copy()
        return outputs


def packed_batches(
    inputs: Sequence[Encoded], max_rows: int, max_tokens: int
) -> Iterator[tuple[Inputs, list[np.ndarray]]]:
    """Yield each batch, with the indices of the inputs that each of its rows holds."""
    lengths = np.array([max(len(encoded.ids), SHORTEST_TEXT) for encoded in inputs])
    length = rounded_up(int(max(lengths.max(), min(lengths.sum(), _SHORTEST_FULL_ROW, max_tokens))), least=16)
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
        for segment, text in enumerate((inputs[index] for index in members), 1):
            place = row, slice(start, start + len(text.ids))
            ids[place] = text.ids
            positions[place] = np.arange(len(text.ids))
            segment_ids[place] = segment
            token_types[place] = text.types or 0
            start += len(text.ids)
    return Inputs(ids, positions, segment_ids, token_types)
