"""Where the trainer's batches come from. A source has a position, which each checkpoint saves.

`DatasetSource` reads prepared rows. `RolloutSource` in `objectives/grpo.py` samples them from the model.
"""

import io
import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from elm.data import Batch, Batches

_ARRAYS, _METRICS = "batch.npz", "batch.json"


class Prepared(NamedTuple):
    batch: Batch
    """Each array has an entry for each row, or for each example if a microbatch must keep its rows together."""
    metrics: Mapping[str, float] = {}
    """Means over the step's examples that are known before it runs."""


class BatchSource(Protocol):
    def next(self) -> Prepared:
        """Return the next step's batch, and move on."""

    def prefetch(self) -> None:
        """Do work for the next batch that needs no weights. It is called while the devices run a step."""

    def position(self) -> dict[str, bytes]:
        """Return the files that a checkpoint needs, beside its step, for `seek`."""

    def seek(self, step: int, checkpoint: Path) -> None:
        """Continue after `step` batches, with the files that `position` gave in the folder `checkpoint`."""


class DatasetSource:
    """Batches that depend only on the step, so the step is the whole position, on any number of hosts."""

    def __init__(self, batches: Batches, prepare: Callable[[Batches, int], Prepared]) -> None:
        self._batches, self._prepare, self._step = batches, prepare, 0

    def next(self) -> Prepared:
        self._step += 1
        return self._prepare(self._batches, self._step - 1)

    def prefetch(self) -> None:
        self._batches.prefetch(self._step)

    def position(self) -> dict[str, bytes]:
        return {}

    def seek(self, step: int, checkpoint: Path) -> None:
        self._step = step


class RepeatedSource:
    """Repeats each batch of another source. A checkpoint holds the one in use, as it cannot be sampled again."""

    def __init__(self, source: BatchSource, repeats: int) -> None:
        self._source, self._repeats, self._uses = source, repeats, 0
        self._current: Prepared

    def next(self) -> Prepared:
        if not self._uses:
            self._current = self._source.next()
        self._uses = (self._uses + 1) % self._repeats
        return self._current

    def prefetch(self) -> None:
        if not self._uses:
            self._source.prefetch()

    def position(self) -> dict[str, bytes]:
        if not self._uses:
            return self._source.position()
        arrays = io.BytesIO()
        np.savez(arrays, **self._current.batch)  # type: ignore[arg-type]
        metrics = json.dumps(self._current.metrics).encode()
        return self._source.position() | {_ARRAYS: arrays.getvalue(), _METRICS: metrics}

    def seek(self, step: int, checkpoint: Path) -> None:
        self._source.seek(math.ceil(step / self._repeats), checkpoint)
        self._uses = step % self._repeats
        if self._uses:
            with np.load(checkpoint / _ARRAYS, allow_pickle=False) as arrays:
                self._current = Prepared(dict(arrays), json.loads((checkpoint / _METRICS).read_bytes()))
