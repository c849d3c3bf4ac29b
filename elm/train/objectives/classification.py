"""A sequence classifier's losses: for one class, for several at once, and for a number."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from elm.data import Batch, Batches, RowEncoder
from elm.data.labelled_images import LABELLED_IMAGES
from elm.data.labels import label_sets, numbering, read_label, score_of
from elm.data.tasks import LABELLED, SCORED
from elm.errors import DataError
from elm.models.classifier import SequenceClassifier
from elm.train.objectives.base import CONFUSION, DeviceBatch, Loss, Objective, Prepared, Stage, Terms, inputs_of

MAX_LABELS = 100_000
# The report shows no larger confusion matrix.
MAX_CONFUSED_LABELS = 100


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
    if len(own) > 1 and set(found) <= numbering(own).keys():
        return own
    if len(names := tuple(dict.fromkeys(map(read_label, declared)))) > 1 and set(found) <= set(names):
        return names
    if not 2 <= len(found) <= MAX_LABELS:
        raise DataError(f"A classifier needs 2 to {MAX_LABELS:,} distinct labels, and the data have {len(found):,}.")
    return tuple(sorted(found, key=lambda name: (len(name) if name.isdecimal() else 0, name)))


def with_row_values(stage: Stage, batch: Batch, examples: Sequence[Mapping[str, Any]], **arrays: np.ndarray) -> Batch:
    """The batch with its token types, and with `arrays`, which have an entry for each example, filled up."""
    padding = (0, len(batch["input_ids"]) - len(examples))
    if stage.model.description.spec.embedding.token_types > 1:
        starts = np.pad([values.get("second_text", stage.config.sequence_length) for values in examples], padding)
        is_second = (batch["positions"] >= starts[:, None]) & (batch["segment_ids"] > 0)
        batch = batch | {"token_types": is_second.astype(np.int32)}
    return batch | {name: np.pad(array, [padding, *[(0, 0)] * (array.ndim - 1)]) for name, array in arrays.items()}


@dataclass(frozen=True)
class Classification(Objective):
    """Cross-entropy, with accuracy and macro F1. For one logit it is binary cross-entropy."""

    one_logit: bool = False
    """Whether the checkpoint's head has one logit, as a cross-encoder's has. Labels may then be scores."""
    images: bool = False
    loss: Loss | None = None
    """In place of the cross-entropy."""

    metrics: ClassVar[tuple[str, ...]] = ("accuracy", "f1")
    has_confusion = True

    @property
    def encoder(self) -> RowEncoder:
        return LABELLED_IMAGES if self.images else SCORED if self.one_logit else LABELLED

    def prepare(self, stage: Stage, batches: Batches, step: int) -> Prepared:
        examples = batches.values(step)
        targets = self.targets([values["label"] for values in examples], stage.model.labels)
        return Prepared(with_row_values(stage, batches[step], examples, label=targets))

    def largest_batch(self, stage: Stage) -> Batch:
        batch = super().largest_batch(stage)
        if self.images:
            batch |= stage.model.vision.as_patches(np.zeros(batch["input_ids"].shape, object))
        return with_row_values(stage, batch, [], label=self.targets([], stage.model.labels))

    def weight(self, batch: DeviceBatch) -> Array:
        return batch["segment_ids"].any(1).sum()

    def __call__(self, model: SequenceClassifier, batch: DeviceBatch, remat: bool) -> Terms:
        output = model.forward(inputs_of(batch), remat=remat)
        scores, real = model.read_out(output.hidden, inputs_of(batch)), batch["segment_ids"].any(1, keepdims=True)
        loss, metrics, _ = self.terms(scores, batch["label"], real)
        if self.loss is not None:
            loss = jnp.where(real[:, 0], self.loss(scores, batch["label"]), 0).sum()
        return Terms(loss, metrics, output.balance_loss)

    def targets(self, found: Sequence[str], labels: tuple[str, ...]) -> np.ndarray:
        if len(labels) == 1:
            return np.array(list(map(score_of, found)), np.float32)
        numbers = numbering(labels)
        return np.array([numbers[label] for label in found], np.int32)

    def terms(self, scores: Array, labels: Array, real: Array) -> Terms:
        if scores.shape[1] == 1:  # The logit of the class 1, against 0 for the class 0.
            scores, targets = jnp.pad(scores, ((0, 0), (1, 0))), jnp.stack([1 - labels, labels], 1)
        else:
            targets = jax.nn.one_hot(labels, scores.shape[1])
        classes = jnp.arange(scores.shape[1])
        actual, predicted = (classes == each.argmax(1)[:, None] for each in (targets, scores))
        metrics = _counts(actual, predicted, real) | confusion(targets.argmax(1), scores, real[:, 0])
        return Terms(-jnp.where(real, targets * jax.nn.log_softmax(scores), 0).sum(), metrics)

    def report(self, means: Mapping[str, Any]) -> dict[str, float]:
        """F1 is the mean over the labels that occur or are predicted."""
        figures = dict(means)
        true_positives, totals = figures.pop("counts")
        seen = totals > 0
        f1 = np.mean(2 * true_positives[seen] / totals[seen]) if seen.any() else 0
        return super().report(figures | {"f1": f1})


@dataclass(frozen=True)
class MultiLabel(Classification):
    """The mean of each label's binary cross-entropy. Accuracy counts the rows that are wholly right."""

    multi_hot: bool = False

    has_confusion = False

    def targets(self, found: Sequence[str], labels: tuple[str, ...]) -> np.ndarray:
        return label_sets(found, labels, self.multi_hot)

    def terms(self, scores: Array, labels: Array, real: Array) -> Terms:
        losses = jax.nn.softplus(jnp.where(labels, -scores, scores))
        return Terms(jnp.where(real, losses, 0).mean(1).sum(), _counts(labels, scores > 0, real))


@dataclass(frozen=True)
class Regression(Classification):
    """The squared error, with the mean absolute error."""

    metrics = ("mae",)
    has_confusion = False

    def targets(self, found: Sequence[str], labels: tuple[str, ...]) -> np.ndarray:
        return np.array(list(map(float, found)), np.float32)

    def terms(self, scores: Array, labels: Array, real: Array) -> Terms:
        errors = jnp.where(real, scores - labels[:, None], 0)
        return Terms(jnp.square(errors).sum(), {"mae": jnp.abs(errors).sum()})

    def report(self, means: Mapping[str, Any]) -> dict[str, float]:
        return Objective.report(self, means)


def confusion(actual: Array, logits: Array, real: Array) -> dict[str, Array]:
    if (labels := logits.shape[-1]) > MAX_CONFUSED_LABELS:
        return {}
    rows, columns = (jax.nn.one_hot(each.ravel(), labels) for each in (jnp.where(real, actual, -1), logits.argmax(-1)))
    return {CONFUSION: rows.T @ columns}


def _counts(actual: Array, predicted: Array, real: Array) -> dict[str, Array]:
    actual, predicted = actual & real, predicted & real
    return {
        "accuracy": (real[:, 0] & (actual == predicted).all(1)).sum(),
        "counts": jnp.stack([(actual & predicted).sum(0), actual.sum(0) + predicted.sum(0)]),
    }
