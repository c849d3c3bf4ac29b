"""The factors of all adapters of one layer."""

from typing import NamedTuple

import numpy as np

from elm.ops.matmul.stored import Indexed


class JoinedFactors(NamedTuple):
    """The adapters' rows follow one another, so none is padded to another's rank."""

    a: Indexed
    """[layers, rows, in]"""
    b: Indexed
    """[layers, rows, out], times each adapter's scale."""
    ranks: tuple[int, ...]
    """By adapter id. The base has rank 0, as has an adapter that leaves this layer alone."""

    @property
    def starts(self) -> np.ndarray:
        """Each adapter's first row, and then the end of the last."""
        return np.cumsum((0, *self.ranks), dtype=np.int32)
