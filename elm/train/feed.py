"""Each step's batch. GRPO may train on one for several steps, and a checkpoint between those steps holds it."""

import io
import json
from pathlib import Path

import numpy as np

from elm.data import Batches
from elm.train.objectives.base import Objective, Prepared, Stage

_ARRAYS, _METRICS = "batch.npz", "batch.json"


class Feed:
    def __init__(self, objective: Objective, stage: Stage, batches: Batches) -> None:
        self._objective, self._stage, self._batches = objective, stage, batches
        self._uses = stage.config.num_iterations or 1
        self._prepared: Prepared

    def __getitem__(self, step: int) -> Prepared:
        """Steps are asked for in order."""
        if step % self._uses == 0:
            self._prepared = self._objective.prepare(self._stage, self._batches, step // self._uses)
        return self._prepared

    def prefetch(self, step: int) -> None:
        if step % self._uses == 0:
            self._batches.prefetch(step // self._uses)

    def files(self, step: int) -> dict[str, bytes]:
        """The batch in use, for the checkpoint of `step`. A resumed run lacks the weights that sampled it."""
        if step % self._uses == 0:
            return {}
        arrays = io.BytesIO()
        np.savez(arrays, **self._prepared.batch)  # type: ignore[arg-type]
        return {_ARRAYS: arrays.getvalue(), _METRICS: json.dumps(self._prepared.metrics).encode()}

    def restore(self, checkpoint: Path, step: int) -> None:
        if step % self._uses:
            with np.load(checkpoint / _ARRAYS, allow_pickle=False) as arrays:
                self._prepared = Prepared(dict(arrays), json.loads((checkpoint / _METRICS).read_bytes()))
