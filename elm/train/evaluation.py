"""An objective's metrics on held-out data."""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from elm.data import Batches
from elm.train.means import Means
from elm.train.microbatches import to_devices
from elm.train.objectives.base import CONFUSION, DeviceBatch, Objective, Stage, Terms
from elm.train.step import sum_over_microbatches


class Evaluation(NamedTuple):
    metrics: dict[str, float]
    confusion: list[list[int]] | None
    """A classifier's counts, by actual and then by predicted label."""


class Evaluator:
    def __init__(self, objective: Objective, stage: Stage) -> None:
        self.stage = stage
        self.constants = objective.constants(stage)
        self._objective = objective

        def evaluate(model: Any, microbatches: DeviceBatch, constants: dict[str, Any]) -> tuple[Terms, jax.Array]:
            adds = not stage.config.conventions.eval_loss_without_aux
            terms = partial(objective.with_aux_loss, model, config=stage.config, adds=adds)
            return sum_over_microbatches(
                lambda batch: (terms(batch | constants), objective.weight(batch)), microbatches
            )

        self._evaluate = jax.jit(evaluate)

    def __call__(self, batches: Batches) -> Evaluation:
        """With the weights that the stage's model has now."""
        objective, stage = self._objective, self.stage
        known = Means()
        sums = []
        for step in range(batches.steps_per_epoch):
            batch, means = objective.prepare(stage, batches, step)
            known.add(means, len(batches.values(step)))
            microbatches = to_devices(batch, objective.packs_step, stage.config, stage.model)
            sums.append(self._evaluate(stage.model, microbatches, self.constants))
        terms, weight = jax.tree.map(lambda *values: np.sum(values, axis=0, dtype=np.float64), *jax.device_get(sums))
        totals = {"loss": terms.loss, **terms.metrics}
        figures = objective.report({name: total / max(weight, 1) for name, total in totals.items()})
        figures |= known.values() | objective.score_outputs(stage, batches)
        confusion = totals[CONFUSION].astype(int).tolist() if CONFUSION in totals else None
        return Evaluation({f"eval_{name}": value for name, value in figures.items()}, confusion)
