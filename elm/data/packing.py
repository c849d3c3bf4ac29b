"""Bin packing of examples into rows."""

from bisect import bisect_right

import numpy as np


def pack(lengths: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """Indices of examples, and bounds: row `r` holds `indices[bounds[r] : bounds[r + 1]]`.

    Each row starts with the longest example left. It then takes one that fills it exactly, else the longest that
    leaves room for another, else the longest that fits. Rows come in the order of their first examples.
    """
    by_length = np.argsort(lengths, kind="stable")
    distinct, firsts, counts = (part.tolist() for part in np.unique(lengths[by_length], True, return_counts=True))
    cursors, left = dict(zip(distinct, firsts, strict=True)), dict(zip(distinct, counts, strict=True))
    row_of = np.empty(len(lengths), np.int64)
    rows = 0
    while distinct:
        room = capacity
        while fitting := bisect_right(distinct, room):
            if room < capacity and distinct[fitting - 1] != room:
                fitting = bisect_right(distinct, room - distinct[0]) or fitting
            length = distinct[fitting - 1]
            row_of[by_length[cursors[length]]] = rows
            room -= length
            cursors[length] += 1
            left[length] -= 1
            if not left[length]:
                del distinct[fitting - 1]
        rows += 1
    first_of_row = np.unique(row_of, return_index=True)[1][row_of]
    indices = np.argsort(first_of_row, kind="stable")
    return indices, np.append(np.flatnonzero(np.diff(first_of_row[indices], prepend=-1)), len(lengths))
