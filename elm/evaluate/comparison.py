"""Comparing two models on the same samples, with a paired bootstrap.

A metric is computed again from each resample of the samples' `scores`. It gets an interval only if that computation
gives the reported value on all the samples, so a metric that is aggregated in an unknown way gets none.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from elm.evaluate.gate import Interval
from elm.evaluate.metrics import class_metrics, multi_label_metrics, regression_metrics
from elm.evaluate.results import Evaluation, Metrics, Sample, Scores
from elm.report.samples import shortened
from elm.train.best import is_higher_better

RESAMPLES = 2000
_NORMAL_ENDS = np.array([-1.959964, 1.959964])
_SHOWN_OF_A_KIND = 4

Statistic = Callable[[np.ndarray], Metrics]
"""Computes a task's metrics on the samples that have these indices."""

# The metrics that are not means themselves, from the means of the scores.
_FORMULAS: dict[str, Callable[[Metrics], float]] = {
    "perplexity": lambda mean: np.exp(mean["loss"]),
    "word_perplexity": lambda mean: np.exp(mean["loss"] / mean["words"]),
    "byte_perplexity": lambda mean: np.exp(mean["loss"] / mean["bytes"]),
    "bits_per_byte": lambda mean: mean["loss"] / mean["bytes"] / math.log(2),
    "wer": lambda mean: mean["word_edits"] / mean["words"],
    "cer": lambda mean: mean["character_edits"] / mean["characters"],
    "f1": lambda mean: 2 * mean["right"] / (mean["expected"] + mean["found"] or 1),
    "precision": lambda mean: mean["right"] / (mean["found"] or 1),
    "recall": lambda mean: mean["right"] / (mean["expected"] or 1),
    "mcc": lambda mean: (
        (mean["right"] - mean["expected"] * mean["found"])
        / (np.sqrt(np.prod([mean[side] * (1 - mean[side]) for side in ("expected", "found")])) or 1)
    ),
    "accuracy": lambda mean: mean["right_tags"] / mean["words"],
}


def paired_intervals(task: str, first: Scores, second: Scores) -> dict[str, Interval]:
    """Return the 95% interval of each TASK.METRIC of `first` minus that of `second`."""
    if (count := len(first.samples)) < 2:
        return {}
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # A resample may hold no score.
        statistics = _statistic(first.samples), _statistic(second.samples)
        whole = [statistic(np.arange(count)) for statistic in statistics]
        names = [name for name in first.metrics if all(map(_agrees, (first, second), whole, (name, name)))]
        if not (names := [name for name in names if name != "unscored"]):  # It only says which rows count.
            return {}
        random, differences = np.random.default_rng(0), np.empty((RESAMPLES, len(names)))
        for row in differences:
            indices = random.integers(count, size=count)
            ours, theirs = (statistic(indices) for statistic in statistics)
            row[:] = [ours[name] - theirs[name] for name in names]
        bounds = np.nanquantile(differences, (0.025, 0.975), axis=0).T
    intervals = {}
    for name, ends in zip(names, bounds, strict=True):
        left, right = (_column(side.samples, name) for side in (first, second))
        is_scored = ~np.isnan(left)
        if (is_scored == np.isnan(right)).any():  # The two metrics are of different samples.
            continue
        if is_scored.any() and _is_share(first, name) and _is_share(second, name):
            ends = _shares_interval((left - right)[is_scored])
        if np.isfinite(ends).all():
            intervals[f"{task}.{name}"] = Interval(float(ends[0]), float(ends[1]), int(is_scored.sum()) or count)
    return intervals


def _column(samples: Sequence[Sample], name: str) -> np.ndarray:
    return np.array([sample["scores"].get(name) for sample in samples], np.float64)


def _is_share(scores: Scores, name: str) -> bool:
    values = _column(scores.samples, name)
    return bool(np.isin(values[~np.isnan(values)], (0, 1)).all()) and _agrees(scores, {name: np.nanmean(values)}, name)


def _shares_interval(differences: np.ndarray) -> np.ndarray:
    """Return the adjusted Wald interval of Bonett and Price, which adds one win and one loss.

    A resample holds only what was seen, so by the bootstrap two models that agree on 20 rows are certainly equal.
    """
    padded = np.append(differences, (1, -1))
    return np.clip(padded.mean() + _NORMAL_ENDS * padded.std() / math.sqrt(len(padded)), -1, 1)


def _agrees(scores: Scores, computed: Metrics, name: str) -> bool:
    return math.isclose(scores.metrics.get(name, math.nan), computed.get(name, math.nan), rel_tol=1e-5, abs_tol=1e-7)


def _statistic(samples: Sequence[Sample]) -> Statistic:
    names = list(dict.fromkeys(name for sample in samples for name in sample["scores"]))
    table = np.array([[sample["scores"].get(name) for name in names] for sample in samples], np.float64)
    # Scores that are means over a sample's tokens count by its length.
    weights = ~np.isnan(table) * (table[:, [names.index("tokens")]] if "tokens" in names else 1.0)
    totals, from_labels = np.where(weights > 0, table * weights, 0), _label_statistic(samples, names)

    def statistic(indices: np.ndarray) -> Metrics:
        counts = np.bincount(indices, minlength=len(samples)).astype(np.float64)
        metrics = dict(zip(names, counts @ totals / (counts @ weights), strict=True))
        for name, formula in _FORMULAS.items():
            with suppress(KeyError):
                metrics[name] = formula(metrics)
        return metrics | from_labels(indices)

    return statistic


def _label_statistic(samples: Sequence[Sample], names: Sequence[str]) -> Statistic:
    """Return a classifier's metrics, such as F1 and the correlations, which need the labels themselves."""
    sides: Any = [[sample.get(key) for sample in samples] for key in ("reference", "answer")]
    kinds = {type(value) for side in sides for value in side}
    if "mse" in names and kinds == {float}:
        score, arrays = regression_metrics, np.array(sides)
    elif "accuracy" in names and kinds == {str}:
        score, arrays = class_metrics, np.unique(np.array(sides), return_inverse=True)[1].reshape(2, -1)
    elif "accuracy" in names and kinds == {list}:
        labels = sorted({str(label) for side in sides for row in side for label in row})
        score, arrays = multi_label_metrics, np.array([[np.isin(labels, row) for row in side] for side in sides])
    else:
        return lambda _: {}
    return lambda indices: score(*arrays[:, indices])


def scores_by_task(evaluation: Evaluation, *, of_baseline: bool = False) -> dict[str, Scores]:
    """Return each task's metrics with its samples. A group of lm-eval has those of its tasks."""
    samples = defaultdict(list)
    for sample in evaluation.samples:
        for task in (sample["task"], *sample.get("groups", ())):
            samples[task].append(sample | sample.get("baseline", {"scores": {}}) if of_baseline else sample)
    results = evaluation.baseline if of_baseline else evaluation.results
    return {task: Scores(metrics, samples[task]) for task, metrics in results.items()}


def have_same_rows(first: Scores, second: Scores) -> bool:
    def rows(scores: Scores) -> list[tuple[Any, ...]]:
        return [(row.get("prompt"), row.get("reference"), row["scores"].get("tokens")) for row in scores.samples]

    return rows(first) == rows(second)


def compared(model: Mapping[str, Scores], baseline: Mapping[str, Scores]) -> Evaluation:
    """Join the scores of a model with those of its baseline, if it has one."""
    samples: list[Sample] = []
    highlights: dict[str, Any] = {}
    for task, scores in model.items():
        found: list[Sample] = [{"task": task, "index": index} | sample for index, sample in enumerate(scores.samples)]
        # Two tokenizers may disagree on which of an embedder's queries are the same, and then nothing pairs them.
        is_paired = task in baseline and len(baseline[task].samples) == len(found)
        for sample, other in zip(found, baseline[task].samples, strict=True) if is_paired else ():
            sample["baseline"] = {key: value for key, value in other.items() if key in ("answer", "scores")}
            sample["change"] = _change(sample["scores"], other["scores"])
        samples += found
        highlights |= {task: _highlights(found)} if found else {}
    results, others = ({task: scores.metrics for task, scores in side.items()} for side in (model, baseline))
    evaluation = Evaluation(results, others, highlights=highlights, samples=samples)
    ours = scores_by_task(evaluation)
    for task, theirs in scores_by_task(evaluation, of_baseline=True).items() if baseline else ():
        evaluation.intervals.update(paired_intervals(task, ours[task], theirs))
    return evaluation


def _change(scores: Metrics, baseline: Metrics) -> str:
    name = next(iter(scores), "")
    value, other = np.array([scores.get(name), baseline.get(name)], np.float64)
    if np.isnan([value, other]).any():
        return "unscored"
    if math.isclose(value, other, rel_tol=1e-6):
        return "same"
    return "better" if (value > other) == is_higher_better(name) else "worse"


def _highlights(samples: Iterable[Sample]) -> dict[str, Any]:
    """Count the samples of each kind of change, and keep the first few of each, shortened."""
    kinds: dict[str, list[Sample]] = {"worse": [], "better": [], "same": [], "unscored": []}
    for sample in samples:
        kinds.setdefault(sample.get("change", ""), []).append(sample)
    shown = [shortened(sample) for found in kinds.values() for sample in found[:_SHOWN_OF_A_KIND]]
    return {kind: len(found) for kind, found in kinds.items() if found and kind} | {"samples": shown}
