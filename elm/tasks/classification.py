"""What text and image classifiers share: objectives, the predictor, choosing labels from the data, and metrics."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from elm.config import RunConfig
from elm.console import notice
from elm.data import Batch, Batches, Datasets, RowEncoder
from elm.data.labels import (
    FRACTION,
    LIST,
    is_fraction,
    is_multi_hot,
    label_sets,
    labels_in,
    number_of,
    numbering,
    read_label,
    score_of,
)
from elm.data.rows import Row, require
from elm.errors import DataError
from elm.evaluate import Scores
from elm.evaluate.metrics import class_metrics, multi_label_metrics, regression_metrics
from elm.models.description import MULTI_LABEL, REGRESSION, SINGLE_LABEL, Description, numbered_labels
from elm.models.image_models import ImageClassifier
from elm.tasks.base import Head, values_of
from elm.tasks.predictor import Predictor
from elm.train.auxiliary import DeviceBatch, inputs_of
from elm.train.batch_source import Prepared
from elm.train.objectives.base import CONFUSION, Loss, Objective, StepContext, Terms

MAX_LABELS = 100_000
# The report shows a confusion matrix for at most this many labels.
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
    """A custom loss that replaces the cross-entropy."""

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
        loss, metrics, *_ = self.terms(scores, batch["target"], real)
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
        actual, predicted = (classes == values.argmax(1)[:, None] for values in (targets, scores))
        metrics = _counts(actual, predicted, real) | confusion(targets.argmax(1), scores, real[:, 0])
        return Terms(-jnp.where(real, targets * jax.nn.log_softmax(scores), 0).sum(), metrics)

    def report(self, means: Mapping[str, Any]) -> dict[str, float]:
        """F1 is the mean over the labels that occur or are predicted."""
        metrics = dict(means)
        true_positives, totals = metrics.pop("counts")
        seen = totals > 0
        f1 = np.mean(2 * true_positives[seen] / totals[seen]) if seen.any() else 0
        return super().report(metrics | {"f1": f1})


@dataclass(frozen=True)
class MultiLabel(Classification):
    """The mean of each label's binary cross-entropy. Accuracy counts the rows with every label right."""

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
    rows = jax.nn.one_hot(jnp.where(real, actual, -1).ravel(), labels)
    columns = jax.nn.one_hot(logits.argmax(-1).ravel(), labels)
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
    """The softmax of the logits. With one label or `multi_label_classification`, each logit's sigmoid."""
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
        """Return the classification for JSON, with all the `labels` that apply or a regression's `score`."""
        result, problem = self.classification(logits)._asdict(), self.model.description.config.get("problem_type")
        if problem == MULTI_LABEL:
            result["labels"] = [self.model.labels[index] for index in np.flatnonzero(logits > 0)]
        if problem == REGRESSION and len(logits) == 1:
            result["score"] = float(logits[0])
        return result


def as_classification(config: RunConfig) -> RunConfig:
    """Replace the default objective `sft` by `classification`, which is what it means for a classifier."""
    if config.trainer.trainer_type != "sft":
        return config
    notice("Chose trainer.trainer_type=classification, as the model is a classifier.")
    return config.replace_in("trainer", trainer_type="classification")


def choose_labels(
    found: Collection[str], stored: tuple[str, ...], declared: Sequence[str] = (), *, one_logit: bool = False
) -> tuple[str, ...]:
    """Return the checkpoint's `stored` labels if the data use their names or numbers, or score its one logit.

    Otherwise return the data's labels, in the order that a `ClassLabel` column has `declared`, or else sorted.
    """
    if one_logit:
        if all(score_of(label) is not None for label in found):
            return stored
        if scores := sorted(label for label in found if score_of(label) not in (None, 0, 1)):
            other = min(label for label in found if score_of(label) is None)
            raise DataError(f"The labels have both the score {scores[0]} and {other!r:.40}. Scores lie from 0 to 1.")
    if len(stored) > 1 and set(found) <= numbering(stored).keys():
        return stored
    if len(names := tuple(dict.fromkeys(map(read_label, declared)))) > 1 and set(found) <= set(names):
        return names
    if not 2 <= len(found) <= MAX_LABELS:
        raise DataError(f"A classifier needs 2 to {MAX_LABELS:,} distinct labels, but the data have {len(found):,}.")
    return tuple(sorted(found, key=lambda name: (len(name) if name.isdecimal() else 0, name)))


def choose_head(config: RunConfig, description: Description, objective: Classification, datasets: Datasets) -> Head:
    problem, fitted, labels = _choose_problem(config, description, objective, datasets)
    stored = description.config.get("problem_type") or SINGLE_LABEL
    # transformers refuses single_label_classification for one logit, and an export drops a type that does not fit.
    is_kept = problem == stored or (problem == SINGLE_LABEL and len(description.labels) == 1)
    return Head(fitted, labels, None if is_kept else problem)


def _choose_problem(
    config: RunConfig, description: Description, objective: Classification, datasets: Datasets
) -> tuple[str | None, Objective, tuple[str, ...]]:
    """Return transformers' `problem_type`, the objective for it, and the labels."""
    found = {label for split in splits_of(datasets) for label in split.distinct("label")}
    stored, problem = description.labels, _problem_type(config, description, found)
    declared = next((stats.class_names for stats in datasets.train.source_stats if stats.class_names), [])
    if not config.trainer.conventions.detects_problem_type:
        return None, objective, choose_labels(found, stored, declared)
    if problem == REGRESSION:
        if others := sorted(label for label in found if number_of(label) is None):
            raise _mixed_labels(datasets, FRACTION, f"Regression needs numbers, but one label is {others[0]!r:.40}")
        return problem, Regression(objective.rows, objective.one_logit), stored if len(stored) == 1 else ("score",)
    if fractions := sorted(filter(is_fraction, found)):
        if problem == SINGLE_LABEL and objective.one_logit and all(score_of(label) is not None for label in found):
            return problem, objective, stored
        other = min((label for label in found if not is_fraction(label)), default=problem)
        raise _mixed_labels(datasets, FRACTION, f"The labels have both the score {fractions[0]} and {other!r:.40}")
    if problem == MULTI_LABEL:
        if multi_hot := is_multi_hot(found):
            count = len(labels_in(min(found)))
            labels = stored if len(stored) == count else numbered_labels(count)
        else:
            labels = choose_labels({name for label in found for name in labels_in(label)}, stored)
        return problem, MultiLabel(objective.rows, multi_hot=multi_hot), labels
    if any(labels_in(label) != [label] for label in found):
        raise _mixed_labels(datasets, LIST, f"problem_type is {problem}, but some labels are lists")
    return problem, objective, choose_labels(found, stored, declared, one_logit=objective.one_logit)


def _problem_type(config: RunConfig, description: Description, found: Collection[str]) -> str:
    if chosen := config.model.config_overrides.get("problem_type"):
        return chosen
    if any(labels_in(label) != [label] for label in found):
        return MULTI_LABEL
    if any(number_of(label) is None for label in found):
        return SINGLE_LABEL
    one_logit = len(description.labels) == 1
    if one_logit and description.config.get("problem_type") == REGRESSION:
        return REGRESSION
    if one_logit and all(score_of(label) is not None for label in found):
        return SINGLE_LABEL
    return REGRESSION if config.model.num_labels == 1 or any(map(is_fraction, found)) else SINGLE_LABEL


def splits_of(datasets: Datasets) -> list[Batches]:
    return [split for split in (datasets.train, datasets.eval) if split]


def _mixed_labels(datasets: Datasets, kind: str, cause: str) -> DataError:
    places = (stats.first_rows.get(kind) for split in splits_of(datasets) for stats in split.source_stats)
    place = next(filter(None, places), None)
    return DataError(f"{cause}." + (f" At {place}, {kind}." if place else "") + " Give labels of one kind.")


def require_known(found: set[str], labels: tuple[str, ...]) -> None:
    if unknown := sorted(found - numbering(labels).keys()):
        raise DataError(f"data.eval has the label {unknown[0]!r:.40}, but the model's are {', '.join(labels):.300}.")


def label_scorer(description: Description, found: list[str]) -> Callable[[np.ndarray], Scores]:
    """Check each example's label, and return the function from a classifier's logits to its scores."""
    labels, problem = description.labels, description.config.get("problem_type")
    if len(labels) == 1:
        is_scores = problem != REGRESSION and all(score_of(label) is not None for label in found)
        if others := [label for label in found if not is_scores and number_of(label) is None]:
            raise DataError(f"data.eval has the label {others[0]!r:.40}, but a model with one output needs numbers.")
        targets = np.array(list(map(score_of if is_scores else number_of, found)))
        if not is_scores:
            return lambda logits: _regression_scores(targets, logits[:, 0])
        if np.isin(targets, (0, 1)).all():
            return lambda logits: _class_scores(("0", "1"), targets.astype(int), (logits[:, 0] > 0).astype(int))
        return lambda logits: _regression_scores(targets, np.exp(-np.logaddexp(0, -logits[:, 0])))
    if problem == MULTI_LABEL:
        multi_hot = is_multi_hot(found) and len(labels_in(found[0])) == len(labels)
        require_known(set() if multi_hot else {name for label in found for name in labels_in(label)}, labels)
        return lambda logits: _class_scores(labels, label_sets(found, labels, multi_hot), logits > 0)
    require_known(set(found), labels)
    numbers = numbering(labels)
    return lambda logits: _class_scores(labels, np.array([numbers[label] for label in found]), logits.argmax(1))


def label_metric_names(description: Description, batches: Batches) -> list[str]:
    found = [values["label"] for values in values_of(batches)]
    return [*label_scorer(description, found)(np.zeros((len(found), len(description.labels)))).metrics, "examples"]


def _class_scores(labels: tuple[str, ...], actual: np.ndarray, predicted: np.ndarray) -> Scores:
    """Score class indices, or Boolean arrays of shape [rows, labels]."""
    names, is_multi_label = np.array(labels), actual.ndim > 1
    pairs = zip(actual.astype(bool if is_multi_label else int), predicted, strict=True)
    named = ((names[wanted].tolist(), names[given].tolist()) for wanted, given in pairs)
    samples = [
        {"answer": given, "reference": wanted, "scores": {"accuracy": float(given == wanted)}}
        for wanted, given in named
    ]
    return Scores((multi_label_metrics if is_multi_label else class_metrics)(actual, predicted), samples)


def _regression_scores(actual: np.ndarray, predicted: np.ndarray) -> Scores:
    samples = [
        {"answer": given, "reference": wanted, "scores": {"mse": (given - wanted) ** 2, "mae": abs(given - wanted)}}
        for wanted, given in zip(actual.astype(float).tolist(), predicted.tolist(), strict=True)
    ]
    return Scores(regression_metrics(actual, predicted), samples)
