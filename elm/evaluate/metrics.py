"""The usual figures of each task, from what was expected and what was predicted."""

import re
import string
from collections import Counter
from collections.abc import Sequence

import numpy as np

from elm.data.tags import entities_of
from elm.evaluate import Metrics

CUTOFF = 10
_WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)


def class_metrics(actual: np.ndarray, predicted: np.ndarray) -> Metrics:
    """From the numbers of classes. F1 is the mean over the classes that occur or are predicted."""
    size = max(actual.max(), predicted.max()) + 1
    right = np.bincount(actual[actual == predicted], minlength=size)
    named = np.bincount(np.concatenate([actual, predicted]), minlength=size)
    return {"accuracy": float(np.mean(actual == predicted)), "f1": _macro_f1(right, named)}


def multi_label_metrics(actual: np.ndarray, predicted: np.ndarray) -> Metrics:
    """From truth values of [rows, labels]. Accuracy counts the rows that are wholly right."""
    right, named = (actual & predicted).sum(0), actual.sum(0) + predicted.sum(0)
    return {
        "f1": _macro_f1(right, named),
        "micro_f1": _share(2 * right.sum(), named.sum()),
        "accuracy": float((actual == predicted).all(1).mean()),
    }


def regression_metrics(actual: np.ndarray, predicted: np.ndarray) -> Metrics:
    errors = predicted.astype(np.float64) - actual
    return {
        "mse": float(np.mean(errors**2)),
        "mae": float(np.mean(np.abs(errors))),
        "pearson": _correlation(actual, predicted),
        "spearman": _correlation(_ranks(actual), _ranks(predicted)),
    }


def entity_metrics(actual: Sequence[Sequence[str]], predicted: Sequence[Sequence[str]]) -> Metrics:
    """An entity is right if its type and both its ends are. Accuracy is that of the words' tags."""
    wanted, found = (
        {(row, *entity) for row, tags in enumerate(each) for entity in entities_of(tags)}
        for each in (actual, predicted)
    )
    same = [a == b for tags in zip(actual, predicted, strict=True) for a, b in zip(*tags, strict=True)]
    right = len(wanted & found)
    return {
        "f1": _share(2 * right, len(wanted) + len(found)),
        "precision": _share(right, len(found)),
        "recall": _share(right, len(wanted)),
        "accuracy": float(np.mean(same)),
    }


def answer_metrics(actual: Sequence[Sequence[str]], predicted: Sequence[str]) -> Metrics:
    """SQuAD's, as shares of 1. Each question counts its best reference, and one with none expects no answer."""
    exact, f1 = [], []
    for answers, answer in zip(actual, predicted, strict=True):
        references, words = [each for each in map(_answer_words, answers) if each] or [[]], _answer_words(answer)
        exact.append(words in references)
        f1.append(max(_overlap(reference, words) for reference in references))
    return {"exact_match": float(np.mean(exact)), "f1": float(np.mean(f1))}


def ranking_metrics(gains: np.ndarray, scores: np.ndarray) -> Metrics:
    """For one query, from each document's relevance and score. Of tied documents the less relevant come first."""
    ranked = gains[np.lexsort((gains, -scores))[:CUTOFF]]
    discounts = 1 / np.log2(np.arange(len(ranked)) + 2)
    hits = np.flatnonzero(ranked > 0)
    return {
        f"ndcg@{CUTOFF}": _share(ranked @ discounts, np.sort(gains)[::-1][:CUTOFF] @ discounts),
        f"mrr@{CUTOFF}": 1 / (int(hits[0]) + 1) if len(hits) else 0.0,
        f"recall@{CUTOFF}": _share(len(hits), np.count_nonzero(gains > 0)),
    }


def mean_metrics(each: Sequence[Metrics]) -> Metrics:
    return {name: float(np.mean([metrics[name] for metrics in each])) for name in each[0]}


def _share(part: float, whole: float | np.number) -> float:
    return float(part / whole) if whole else 0.0


def _macro_f1(right: np.ndarray, named: np.ndarray) -> float:
    return _share((2 * right / named.clip(1)).sum(), np.count_nonzero(named))


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    """0 where either is constant."""
    first, second = (each - each.mean(dtype=np.float64) for each in (first, second))
    return _share(first @ second, np.linalg.norm(first) * np.linalg.norm(second))


def _ranks(values: np.ndarray) -> np.ndarray:
    """Ties share the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2)[places]


def _answer_words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_WITHOUT_PUNCTUATION)).split()


def _overlap(reference: list[str], words: list[str]) -> float:
    if not reference or not words:
        return float(reference == words)
    return 2 * (Counter(reference) & Counter(words)).total() / (len(reference) + len(words))
