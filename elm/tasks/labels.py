"""From a run's data to its head: the labels, and whether they are classes, sets of classes or numbers."""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from elm.config import RunConfig
from elm.data import Batches, Datasets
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
from elm.errors import DataError
from elm.evaluate import Metrics
from elm.evaluate.metrics import class_metrics, multi_label_metrics, regression_metrics
from elm.models.description import MULTI_LABEL, REGRESSION, SINGLE_LABEL, Description, numbered_labels
from elm.tasks.base import Head
from elm.tasks.classification import Classification, MultiLabel, Regression
from elm.train.objectives.base import Objective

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
    if len(own) > 1 and set(found) <= numbering(own).keys():
        return own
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
    own, problem = description.labels, _problem_type(config, description, found)
    declared = next((stats.class_names for stats in datasets.train.source_stats if stats.class_names), [])
    if not config.trainer.conventions.detects_problem_type:
        return None, objective, choose_labels(found, own, declared)
    if problem == REGRESSION:
        if others := sorted(label for label in found if number_of(label) is None):
            raise _mixed_labels(datasets, FRACTION, f"Regression needs numbers, but one label is {others[0]!r:.40}")
        return problem, Regression(objective.rows, objective.one_logit), own if len(own) == 1 else ("score",)
    if fractions := sorted(filter(is_fraction, found)):
        if problem == SINGLE_LABEL and objective.one_logit and all(score_of(label) is not None for label in found):
            return problem, objective, own
        other = min((label for label in found if not is_fraction(label)), default=problem)
        raise _mixed_labels(datasets, FRACTION, f"The labels have both the score {fractions[0]} and {other!r:.40}")
    if problem == MULTI_LABEL:
        if multi_hot := is_multi_hot(found):
            count = len(labels_in(min(found)))
            labels = own if len(own) == count else numbered_labels(count)
        else:
            labels = choose_labels({name for label in found for name in labels_in(label)}, own)
        return problem, MultiLabel(objective.rows, multi_hot=multi_hot), labels
    if any(labels_in(label) != [label] for label in found):
        raise _mixed_labels(datasets, LIST, f"problem_type is {problem}, but some labels are lists")
    return problem, objective, choose_labels(found, own, declared, one_logit=objective.one_logit)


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


def label_scorer(description: Description, found: list[str]) -> Callable[[np.ndarray], Metrics]:
    """From a classifier's logits to its figures, given each example's label."""
    labels, problem = description.labels, description.config.get("problem_type")
    if len(labels) == 1:
        is_scores = problem != REGRESSION and all(score_of(label) is not None for label in found)
        if others := [label for label in found if not is_scores and number_of(label) is None]:
            raise DataError(f"data.eval has the label {others[0]!r:.40}, but a model with one output needs numbers.")
        targets = np.array(list(map(score_of if is_scores else number_of, found)))
        if not is_scores:
            return lambda logits: regression_metrics(targets, logits[:, 0])
        if np.isin(targets, (0, 1)).all():
            return lambda logits: class_metrics(targets.astype(int), (logits[:, 0] > 0).astype(int))
        return lambda logits: regression_metrics(targets, np.exp(-np.logaddexp(0, -logits[:, 0])))
    if problem == MULTI_LABEL:
        multi_hot = is_multi_hot(found) and len(labels_in(found[0])) == len(labels)
        require_known(set() if multi_hot else {name for label in found for name in labels_in(label)}, labels)
        return lambda logits: multi_label_metrics(label_sets(found, labels, multi_hot), logits > 0)
    require_known(set(found), labels)
    numbers = numbering(labels)
    return lambda logits: class_metrics(np.array([numbers[label] for label in found]), logits.argmax(1))
