"""Cross-entropy over a classifier's labels, with accuracy and macro F1."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from elm.data import Batches, RowEncoder
from elm.data.tasks import LABELLED
from elm.errors import DataError
from elm.models.classifier import SequenceClassifier
from elm.train.objectives.base import DeviceBatch, Objective, Prepared, Stage, Terms, inputs_of

MAX_LABELS = 100_000


def choose_labels(found: Collection[str], own: tuple[str, ...]) -> tuple[str, ...]:
    """The checkpoint's `own` labels, where the data use their names or numbers. Otherwise the data's, in order."""
    if len(own) > 1 and set(found) <= _numbering(own).keys():
        return own
    if not 2 <= len(found) <= MAX_LABELS:
        raise DataError(f"A classifier needs 2 to {MAX_LABELS:,} distinct labels, and the data have {len(found):,}.")
    return tuple(sorted(found, key=lambda name: (len(name) if name.isdecimal() else 0, name)))


def _numbering(labels: tuple[str, ...]) -> dict[str, int]:
    names = {name: at for at, name in enumerate(labels)}
    return names if any(map(str.isdecimal, labels)) else {str(at): at for at in names.values()} | names


@dataclass(frozen=True)
class Classification(Objective):
    @property
    def encoder(self) -> RowEncoder:
        return LABELLED

    def prepare(self, stage: Stage, batches: Batches, step: int) -> Prepared:
        batch, numbers = batches[step], _numbering(stage.model.labels)
        labels = np.array([numbers[values["label"]] for values in batches.values(step)], np.int32)
        return Prepared(batch | {"label": np.pad(labels, (0, len(batch["input_ids"]) - len(labels)))})

    def weight(self, batch: DeviceBatch) -> Array:
        return batch["segment_ids"].any(1).sum()

    def __call__(self, model: SequenceClassifier, batch: DeviceBatch, remat: bool) -> Terms:
        output = model.forward(inputs_of(batch), remat=remat)
        scores, real = model.read_out(output.hidden, inputs_of(batch)), batch["segment_ids"].any(1, keepdims=True)
        classes = jnp.arange(scores.shape[1])
        actual, predicted = (real & (classes == chosen[:, None]) for chosen in (batch["label"], scores.argmax(1)))
        counts = jnp.stack([(actual & predicted).sum(0), actual.sum(0) + predicted.sum(0)])
        likelihood = jnp.where(actual, jax.nn.log_softmax(scores), 0).sum()
        return Terms(output.balance_loss * self.weight(batch) - likelihood, {"counts": counts})

    def report(self, means: Mapping[str, Any]) -> dict[str, float]:
        """F1 is the mean over the labels that occur or are predicted."""
        figures = dict(means)
        right, named = figures.pop("counts")
        return super().report(
            figures | {"accuracy": right.sum(), "f1": np.mean(2 * right[named > 0] / named[named > 0])}
        )
