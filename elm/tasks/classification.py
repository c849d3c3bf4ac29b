"""What the classifiers of texts and of images share: their objectives and their predictor."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from elm.config import RunConfig
from elm.console import notice
from elm.data import Batch, Batches, RowEncoder
from elm.data.labels import label_sets, numbering, score_of
from elm.data.rows import Row, require
from elm.models.description import MULTI_LABEL, REGRESSION, Description
from elm.models.image_models import ImageClassifier
from elm.tasks.predictor import Predictor
from elm.train.auxiliary import DeviceBatch, inputs_of
from elm.train.batch_source import Prepared
from elm.train.objectives.base import CONFUSION, Loss, Objective, StepContext, Terms

# The report shows no larger confusion matrix.
MAX_CONFUSED_LABELS = 100


def label_of(row: Row, expected: str) -> Any:
    """Return the row's `label` or `labels`. `expected` tells the user what a row needs if it has neither."""
    field = "labels" if "labels" in row and "label" not in row else "label"
    require(row, [field], expected)
    return row[field]


class RowObjective(Objective):
    """A mean over rows, each of which is one text or pair with a `target`."""

    @abstractmethod
    def row_targets(self, examples: Sequence[Mapping[str, Any]], labels: tuple[str, ...]) -> np.ndarray:
        """Return the target of each example, from its `values`."""

    def prepare(self, context: StepContext, batches: Batches, step: int) -> Prepared:
        return Prepared(self._with_targets(context, batches[step], batches.values(step)))

    def largest_batch(self, context: StepContext) -> Batch:
        return self._with_targets(context, super().largest_batch(context), [])

    def weight(self, batch: DeviceBatch) -> Array:
        return batch["segment_ids"].any(1).sum()

    def _with_targets(self, context: StepContext, batch: Batch, examples: Sequence[Mapping[str, Any]]) -> Batch:
        padding = (0, len(batch["input_ids"]) - len(examples))
        if context.model.description.spec.embedding.token_types > 1:
            starts = [values.get("second_text", context.config.sequence_length) for values in examples]
            is_second = (batch["positions"] >= np.pad(starts, padding)[:, None]) & (batch["segment_ids"] > 0)
            batch = batch | {"token_types": is_second.astype(np.int32)}
        targets = self.row_targets(examples, context.model.labels)
        return batch | {"target": np.pad(targets, [padding, *[(0, 0)] * (targets.ndim - 1)])}


@dataclass(frozen=True)
class Classification(RowObjective):
    """Cross-entropy, with accuracy and macro F1. For one logit it is binary cross-entropy."""

    rows: RowEncoder
    one_logit: bool = False
    """Whether the checkpoint's head has one logit, as a cross-encoder's has. Labels may then be scores."""
    loss: Loss | None = None
    """In place of the cross-entropy."""

    metrics: ClassVar[tuple[str, ...]] = ("accuracy", "f1")
    has_confusion = True

    @property
    def encoder(self) -> RowEncoder:
        return self.rows

    def row_targets(self, examples: Sequence[Mapping[str, Any]], labels: tuple[str, ...]) -> np.ndarray:
        return self.targets([values["label"] for values in examples], labels)

    def largest_batch(self, context: StepContext) -> Batch:
        batch = super().largest_batch(context)
        if isinstance(context.model, ImageClassifier):
            batch |= context.model.vision.as_patches(np.zeros(batch["input_ids"].shape, object))
        return batch

    def __call__(self, model: Any, batch: DeviceBatch, remat: bool) -> Terms:
        output = model.forward(inputs_of(batch), remat=remat)
        scores, real = model.read_out(output.hidden, inputs_of(batch)), batch["segment_ids"].any(1, keepdims=True)
        loss, metrics, _ = self.terms(scores, batch["target"], real)
        if self.loss is not None:
            loss = jnp.where(real[:, 0], self.loss(scores, batch["target"]), 0).sum()
        return Terms(loss, metrics, output.balance_loss)

    def loss_arguments(self, description: Description, count: int) -> tuple[np.ndarray, np.ndarray]:
        logits, labels = super().loss_arguments(description, count)
        like = self.targets([], description.labels)
        if like.dtype == np.int32:
            return logits, labels
        random = np.random.default_rng(0)
        logits = random.standard_normal(logits.shape, np.float32)
        return logits, random.integers(2, size=(count, *like.shape[1:])).astype(like.dtype)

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


class ClassPrediction(NamedTuple):
    """The likeliest label of one input, with the scores of all labels in the order of `model.labels`."""

    label: str
    probs: list[float]
    """A softmax. With one label or `multi_label_classification`, each logit's sigmoid."""
    logits: list[float]


class ClassPredictor(Predictor):
    def classify(self, inputs: Any) -> list[ClassPrediction]:
        """Return the label, the probabilities and the logits of each input.

        An input is a text, token ids, a list of turns, or `{"text": ..., "text_pair": ...}`. For an image classifier
        it is a path, a `data:` URL, a file's bytes or a Pillow image.

        Example:
            label, probs, logits = engine.classify("A fine film.")[0]
        """
        return [self.classification(logits) for logits in self.run(self.reader.read_all(inputs, folder=Path()))]

    def results(self, inputs: Sequence[Any]) -> list[dict[str, Any]]:
        return [self.classified(logits) for logits in self.run(inputs)]

    def classification(self, logits: np.ndarray) -> ClassPrediction:
        independent = len(logits) == 1 or self.model.description.config.get("problem_type") == MULTI_LABEL
        probs = np.exp(logits - (np.logaddexp(logits, 0) if independent else np.logaddexp.reduce(logits)))
        return ClassPrediction(self.model.labels[logits.argmax()], probs.tolist(), logits.tolist())

    def classified(self, logits: np.ndarray) -> dict[str, Any]:
        """The classification, with all the `labels` that apply or a regression's `score`."""
        result, problem = self.classification(logits)._asdict(), self.model.description.config.get("problem_type")
        if problem == MULTI_LABEL:
            result["labels"] = [self.model.labels[at] for at in np.flatnonzero(logits > 0)]
        if problem == REGRESSION and len(logits) == 1:
            result["score"] = float(logits[0])
        return result


def as_classification(config: RunConfig) -> RunConfig:
    """For a classifier, the default objective `sft` means `classification`."""
    if config.trainer.trainer_type != "sft":
        return config
    notice("Chose trainer.trainer_type=classification, as the model is a classifier.")
    return config.replace_in("trainer", trainer_type="classification")
