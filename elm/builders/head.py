"""From a run's data to its head: the labels, and whether they are classes, sets of classes or numbers."""

from collections.abc import Collection

from elm.config import RunConfig
from elm.console import notice, warn
from elm.data import Batches, Datasets
from elm.data.labels import FRACTION, LIST, is_fraction, is_multi_hot, labels_in, number_of, score_of
from elm.data.tags import OUTSIDE
from elm.errors import DataError
from elm.models.description import Description
from elm.models.detection import MULTI_LABEL, REGRESSION, SINGLE_LABEL, numbered_labels
from elm.train.objectives.base import Objective
from elm.train.objectives.classification import Classification, MultiLabel, Regression, choose_labels


def choose_tags(description: Description, datasets: Datasets) -> tuple[str, ...]:
    steps = (split.values(step) for split in _splits(datasets) for step in range(split.steps_per_epoch))
    found = {tag for examples in steps for values in examples for tag in values["tags"]}
    tags = choose_labels(found, description.labels)
    if tags != description.labels:
        tags = tuple(sorted(tags, key=lambda tag: tag != OUTSIDE))
    if all(tag.removeprefix("LABEL_").isdecimal() for tag in tags):
        warn("The tags are bare numbers, so none means `O`, and entities cannot be told. Give names such as B-PER.")
    notice(f"Tags: {', '.join(tags):.400}.")
    return tags


def choose_head(
    config: RunConfig, description: Description, objective: Classification, datasets: Datasets, from_0_1: bool
) -> tuple[str | None, Objective, tuple[str, ...]]:
    """transformers' `problem_type`, the objective for it, and the labels. A run of elm 0.1 has only classes."""
    found = {label for split in _splits(datasets) for label in split.distinct("label")}
    own, problem = description.labels, _problem_type(config, description, found)
    declared = next((stats.class_names for stats in datasets.train.source_stats if stats.class_names), [])
    if from_0_1:
        return None, objective, choose_labels(found, own, declared)
    if problem == REGRESSION:
        if others := sorted(label for label in found if number_of(label) is None):
            raise _mixed_labels_error(
                datasets, FRACTION, f"Regression needs numbers, and one label is {others[0]!r:.40}"
            )
        return problem, Regression(objective.one_logit, objective.images), own if len(own) == 1 else ("score",)
    if fractions := sorted(filter(is_fraction, found)):
        if problem == SINGLE_LABEL and objective.one_logit and all(score_of(label) is not None for label in found):
            return problem, objective, own
        other = min((label for label in found if not is_fraction(label)), default=problem)
        raise _mixed_labels_error(
            datasets, FRACTION, f"The labels have both the score {fractions[0]} and {other!r:.40}"
        )
    if problem == MULTI_LABEL:
        if multi_hot := is_multi_hot(found):
            count = len(labels_in(min(found)))
            labels = own if len(own) == count else numbered_labels(count)
        else:
            labels = choose_labels({name for label in found for name in labels_in(label)}, own)
        return problem, MultiLabel(images=objective.images, multi_hot=multi_hot), labels
    if any(labels_in(label) != [label] for label in found):
        raise _mixed_labels_error(datasets, LIST, f"problem_type is {problem}, and some labels are lists")
    return problem, objective, choose_labels(found, own, declared, one_logit=objective.one_logit)


def with_problem_type(config: RunConfig, description: Description, problem: str | None) -> RunConfig:
    """As an override, the choice reaches the run's `config.yaml` and every export."""
    stored = description.config.get("problem_type") or SINGLE_LABEL
    # transformers refuses single_label_classification for one logit, and an export drops a type that does not fit.
    if problem in (None, stored) or (problem == SINGLE_LABEL and len(description.labels) == 1):
        return config
    notice(f"Chose model.config_overrides.problem_type={problem}, from the labels.")
    overrides = config.model.config_overrides | {"problem_type": problem}
    return config.model_copy(update={"model": config.model.model_copy(update={"config_overrides": overrides})})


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


def _splits(datasets: Datasets) -> list[Batches]:
    return [split for split in (datasets.train, datasets.eval) if split]


def _mixed_labels_error(datasets: Datasets, kind: str, cause: str) -> DataError:
    places = (stats.first_rows.get(kind) for split in _splits(datasets) for stats in split.source_stats)
    place = next(filter(None, places), None)
    return DataError(f"{cause}." + (f" At {place}, {kind}." if place else "") + " Give labels of one kind.")
