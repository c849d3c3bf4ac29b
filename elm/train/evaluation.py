"""An objective's metrics on held-out data."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from elm.data import Batches
from elm.models.base import Model
from elm.train.auxiliary import DeviceBatch
from elm.train.batch_source import BatchSource
from elm.train.microbatches import to_devices
from elm.train.objectives.base import CONFUSION, EXAMPLE, Objective, StepContext, Terms
from elm.train.step import sum_over_microbatches


@dataclass
class Means:
    """Running means. They leave out values that are not finite, such as the gradient norm of a skipped fp16 step."""

    totals: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The weighted sum and the weight of each metric. JSON can hold it."""

    def add(self, metrics: Mapping[str, float], weight: float = 1) -> None:
        for name, value in metrics.items():
            total, weights = self.totals.get(name, (0, 0))
            self.totals[name] = (total + weight * value, weights + weight) if math.isfinite(value) else (total, weights)

    def values(self) -> dict[str, float]:
        return {name: total / weight if weight else math.nan for name, (total, weight) in self.totals.items()}


class Evaluation(NamedTuple):
    metrics: dict[str, float]
    confusion: list[list[int]] | None
    """A classifier's counts, by actual and then by predicted label."""


def _by_number(terms: Terms, size: int) -> Terms:
    """Put each example's metrics at its place in the step, so that the microbatches' sum holds them all."""
    if not terms.examples:
        return terms
    is_at = terms.examples[EXAMPLE] == jnp.arange(1, size + 1)[:, None]
    placed = {name: jnp.where(is_at, values, 0.0).sum(1) for name, values in terms.examples.items() if name != EXAMPLE}
    return terms._replace(examples=placed)


class Evaluator:
    def __init__(self, objective: Objective, context: StepContext) -> None:
        self.context = context
        self.constants = objective.constants(context)
        self._objective = objective
        size = context.config.total_batch_size * context.config.gradient_accumulation_steps

        def evaluate(model: Model, microbatches: DeviceBatch, constants: dict[str, Any]) -> tuple[Terms, jax.Array]:
            adds = not context.config.conventions.eval_loss_without_aux
            terms = partial(objective.with_aux_loss, model, config=context.config, adds=adds)
            return sum_over_microbatches(
                lambda batch: (_by_number(terms(batch | constants), size), objective.weight(batch)), microbatches
            )

        self._evaluate = jax.jit(evaluate)

    def __call__(
        self, batches: Batches, observe: Callable[[int, BatchSource, Terms], None] | None = None
    ) -> Evaluation:
        """Evaluate the current weights of the context's model. `observe` is called after each step."""
        objective, context = self._objective, self.context
        known = Means()
        source, sums = objective.source(context, batches), []
        for step in range(batches.steps_per_epoch):
            batch, means = source.next()
            known.add(means, len(batches.values(step)))
            microbatches = to_devices(batch, objective.packs_step, context.config, context.model)
            sums.append(self._evaluate(context.model, microbatches, self.constants))
            if observe is not None:
                observe(step, source, sums[-1][0])
        terms, weight = jax.tree.map(lambda *values: np.sum(values, axis=0, dtype=np.float64), *jax.device_get(sums))
        totals = {"loss": terms.loss, **terms.metrics}
        metrics = objective.report({name: total / max(weight, 1) for name, total in totals.items()})
        metrics |= known.values() | objective.score_outputs(context, batches)
        confusion = totals[CONFUSION].astype(int).tolist() if CONFUSION in totals else None
        return Evaluation({f"eval_{name}": value for name, value in metrics.items()}, confusion)
