"""The usual metrics, from what was expected and what was predicted."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from elm.evaluate import Metrics, Sample, Scores

CUTOFF = 10


def class_metrics(actual: np.ndarray, predicted: np.ndarray) -> Metrics:
    """Score class indices. F1 is the mean over the classes that occur or are predicted."""
    size = max(actual.max(), predicted.max()) + 1
    right = np.bincount(actual[actual == predicted], minlength=size)
    named = np.bincount(np.concatenate([actual, predicted]), minlength=size)
    return {"accuracy": float(np.mean(actual == predicted)), "f1": _macro_f1(right, named)}


def multi_label_metrics(actual: np.ndarray, predicted: np.ndarray) -> Metrics:
    """Score Boolean arrays of shape [rows, labels]. Accuracy counts the rows with every label right."""
    right, named = (actual & predicted).sum(0), actual.sum(0) + predicted.sum(0)
    return {
        "f1": _macro_f1(right, named),
        "micro_f1": share(2 * right.sum(), named.sum()),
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


def ranking_metrics(gains: np.ndarray, scores: np.ndarray) -> Metrics:
    """Score one query, from each document's relevance and score. In a tie, the less relevant comes first."""
    ranked = gains[np.lexsort((gains, -scores))[:CUTOFF]]
    discounts = 1 / np.log2(np.arange(len(ranked)) + 2)
    hits = np.flatnonzero(ranked > 0)
    return {
        f"ndcg@{CUTOFF}": share(ranked @ discounts, np.sort(gains)[::-1][:CUTOFF] @ discounts),
        f"mrr@{CUTOFF}": 1 / (int(hits[0]) + 1) if len(hits) else 0.0,
        f"recall@{CUTOFF}": share(len(hits), np.count_nonzero(gains > 0)),
    }


def mean_metrics(results: Sequence[Metrics]) -> Metrics:
    return {name: float(np.mean([metrics[name] for metrics in results])) for name in results[0]}


def share(part: float, whole: float | np.number) -> float:
    return float(part / whole) if whole else 0.0


def _macro_f1(right: np.ndarray, named: np.ndarray) -> float:
    return share((2 * right / named.clip(1)).sum(), np.count_nonzero(named))


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Return Pearson's correlation, or 0 if either array is constant."""
    first, second = (values - values.mean(dtype=np.float64) for values in (first, second))
    return share(first @ second, np.linalg.norm(first) * np.linalg.norm(second))


def _ranks(values: np.ndarray) -> np.ndarray:
    """Ties share the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2)[places]


def transcript_scores(pairs: Iterable[tuple[str, str]]) -> Scores:
    """Return the WER and CER over all pairs of reference and transcript, without case or punctuation."""
    samples: list[Sample] = []
    totals: Counter[str] = Counter()
    for pair in pairs:
        reference, transcript = map(normalized, pair)
        counts = {
            "word_edits": edit_distance(reference.split(), transcript.split()),
            "character_edits": edit_distance(reference, transcript),
            "words": len(reference.split()),
            "characters": len(reference),
        }
        totals.update(counts)
        samples.append({"answer": pair[1], "reference": pair[0], "scores": _rates(counts) | counts})
    return Scores(_rates(totals) | {"words": totals["words"]}, samples)


def _rates(counts: Mapping[str, int]) -> Metrics:
    words, characters = max(counts["words"], 1), max(counts["characters"], 1)
    return {"wer": counts["word_edits"] / words, "cer": counts["character_edits"] / characters}


def normalized(text: str) -> str:
    kept = (character for character in text.lower() if not unicodedata.category(character).startswith("P"))
    return " ".join(unicodedata.normalize("NFC", "".join(kept)).split())


def edit_distance(first: Sequence[str], second: Sequence[str]) -> int:
    """Return the Levenshtein distance, computed one row of the table at a time."""
    others, steps = np.array(list(second), str), np.arange(len(second) + 1)
    row = steps
    for item in first:
        best = np.r_[row[0] + 1, np.minimum(row[1:] + 1, row[:-1] + (others != item))]
        row = np.minimum.accumulate(best - steps) + steps  # Insertions.
    return int(row[-1])
