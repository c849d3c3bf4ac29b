"""Cross-entropy over a classifier's labels, with accuracy and macro F1. For one logit it is binary cross-entropy."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from elm.data import Batch, Batches, RowEncoder
from elm.data.labels import read_label, score_of
from elm.data.tasks import LABELLED, SCORED
from elm.errors import DataError
from elm.models.classifier import SequenceClassifier
from elm.train.objectives.base import DeviceBatch, Objective, Prepared, Stage, Terms, inputs_of

MAX_LABELS = 100_000


def choose_labels(
    found: Collection[str], own: tuple[str, ...], declared: Sequence[str] = (), *, one_logit: bool = False
) -> tuple[str, ...]:
    """The checkpoint's `own` labels, where the data use their names or numbers, or give scores for its one logit.

    Otherwise the data's: as a `ClassLabel` column has `declared` them, or else sorted.
    """
    if one_logit:
        if all(score_of(label) is not None for label in found):
            return own
        if scores := sorted(label for label in found if score_of(label) not in (None, 0, 1)):
            other = min(label for label in found if score_of(label) is None)
            raise DataError(f"The labels have both the score {scores[0]} and {other!r:.40}. Scores lie from 0 to 1.")
    if len(own) > 1 and set(found) <= _numbering(own).keys():
        return own
    if len(names := tuple(dict.fromkeys(map(read_label, declared)))) > 1 and set(found) <= set(names):
        return names
    if not 2 <= len(found) <= MAX_LABELS:
        raise DataError(f"A classifier needs 2 to {MAX_LABELS:,} distinct labels, and the data have {len(found):,}.")
    return tuple(sorted(found, key=lambda name: (len(name) if name.isdecimal() else 0, name)))


def _numbering(labels: tuple[str, ...]) -> dict[str, int]:
    names = {name: at for at, name in enumerate(labels)}
    return names if any(map(str.isdecimal, labels)) else {str(at): at for at in names.values()} | names


@dataclass(frozen=True)
class Classification(Objective):
    one_logit: bool = False
    """Whether the checkpoint's head has one logit, as a cross-encoder's has. Labels may then be scores."""

    @property
    def encoder(self) -> RowEncoder:
        return SCORED if self.one_logit else LABELLED

    def prepare(self, stage: Stage, batches: Batches, step: int) -> Prepared:
        batch, examples, numbers = batches[step], batches.values(step), _numbering(stage.model.labels)
        padding = (0, len(batch["input_ids"]) - len(examples))
        if len(stage.model.labels) == 1:
            labels = np.array([score_of(values["label"]) for values in examples], np.float32)
        else:
            labels = np.array([numbers[values["label"]] for values in examples], np.int32)
        if stage.model.description.spec.embedding.token_types > 1:
            starts = np.pad([values.get("second_text", stage.config.max_length) for values in examples], padding)
            is_second = (batch["positions"] >= starts[:, None]) & (batch["segment_ids"] > 0)
            batch["token_types"] = is_second.astype(np.int32)
        return Prepared(batch | {"label": np.pad(labels, padding)})

    def largest_batch(self, stage: Stage) -> Batch:
        batch = super().largest_batch(stage)
        if stage.model.description.spec.embedding.token_types > 1:
            batch["token_types"] = batch["input_ids"]
        dtype = np.float32 if len(stage.model.labels) == 1 else np.int32
        return batch | {"label": np.zeros(len(batch["input_ids"]), dtype)}

    def weight(self, batch: DeviceBatch) -> Array:
        return batch["segment_ids"].any(1).sum()

    def __call__(self, model: SequenceClassifier, batch: DeviceBatch, remat: bool) -> Terms:
        output = model.forward(inputs_of(batch), remat=remat)
        scores, real = model.read_out(output.hidden, inputs_of(batch)), batch["segment_ids"].any(1, keepdims=True)
        labels = batch["label"]
        if scores.shape[1] == 1:  # The logit of the class 1, against 0 for the class 0.
            scores, targets = jnp.pad(scores, ((0, 0), (1, 0))), jnp.stack([1 - labels, labels], 1)
        else:
            targets = jax.nn.one_hot(labels, scores.shape[1])
        classes = jnp.arange(scores.shape[1])
        actual, predicted = (real & (classes == each.argmax(1)[:, None]) for each in (targets, scores))
        counts = jnp.stack([(actual & predicted).sum(0), actual.sum(0) + predicted.sum(0)])
        likelihood = jnp.where(real, targets * jax.nn.log_softmax(scores), 0).sum()
        return Terms(output.balance_loss * self.weight(batch) - likelihood, {"counts": counts})

    def report(self, means: Mapping[str, Any]) -> dict[str, float]:
        """F1 is the mean over the labels that occur or are predicted."""
        figures = dict(means)
        right, named = figures.pop("counts")
        return super().report(
            figures | {"accuracy": right.sum(), "f1": np.mean(2 * right[named > 0] / named[named > 0])}
        )
