"""Each task's own metrics on `data.eval`."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from elm.data import Batches, RowEncoder
from elm.data.labelled_images import LABELLED_IMAGES
from elm.data.labels import is_multi_hot, label_sets, labels_in, number_of, numbering, score_of
from elm.data.questions import QUESTION_ROWS
from elm.data.retrieval import pair_encoder
from elm.data.tags import TAGGED_ROWS
from elm.data.tasks import LABELLED, SCORED
from elm.errors import DataError
from elm.evaluate import Metrics, metrics
from elm.infer.inputs import Encoded
from elm.infer.predictor import Predictor
from elm.models.description import Description
from elm.models.detection import MULTI_LABEL, REGRESSION
from elm.models.sentence_transformers import EmbeddingSettings

Scorer = Callable[[Any], Metrics]
"""From the task's engine to the figures."""


class TaskScoring(NamedTuple):
    encoder: Callable[[Description], RowEncoder]
    """It must give the examples that training's does, so that a fraction holds out the same ones."""
    prepare: Callable[[Description, Batches], Scorer]
    """It checks the examples before the weights load."""


def _values(batches: Batches) -> list[dict[str, Any]]:
    return [values for step in range(batches.steps_per_epoch) for values in batches.values(step)]


def _sequences(batches: Batches) -> Iterator[list[list[int]]]:
    """The ids of each example's sequences."""
    for batch in batches:
        rows = [ids[real > 0].tolist() for ids, real in zip(batch["input_ids"], batch["segment_ids"], strict=True)]
        examples = (rows[start : start + batches.width] for start in range(0, len(rows), batches.width))
        yield from ([ids for ids in example if ids] for example in examples if example[0])


def _whole_rows(batches: Batches) -> list[dict[str, Any]]:
    if not (rows := [values["row"] for values in _values(batches) if "row" in values]):
        raise DataError("data.eval holds out only later windows of long rows. Name a file, or a larger fraction.")
    return rows


def _require_known(found: set[str], labels: tuple[str, ...]) -> None:
    if unknown := sorted(found - numbering(labels).keys()):
        raise DataError(f"data.eval has the label {unknown[0]!r:.40}, and the model's are {', '.join(labels):.300}.")


def label_scorer(description: Description, found: list[str]) -> Callable[[np.ndarray], Metrics]:
    """From a classifier's logits to its figures, given each example's label."""
    labels, problem = description.labels, description.config.get("problem_type")
    if len(labels) == 1:
        is_scores = problem != REGRESSION and all(score_of(label) is not None for label in found)
        if others := [label for label in found if not is_scores and number_of(label) is None]:
            raise DataError(f"data.eval has the label {others[0]!r:.40}, and a model with one output needs numbers.")
        targets = np.array(list(map(score_of if is_scores else number_of, found)))
        if not is_scores:
            return lambda logits: metrics.regression_metrics(targets, logits[:, 0])
        if np.isin(targets, (0, 1)).all():
            return lambda logits: metrics.class_metrics(targets.astype(int), (logits[:, 0] > 0).astype(int))
        return lambda logits: metrics.regression_metrics(targets, np.exp(-np.logaddexp(0, -logits[:, 0])))
    if problem == MULTI_LABEL:
        multi_hot = is_multi_hot(found) and len(labels_in(found[0])) == len(labels)
        _require_known(set() if multi_hot else {name for label in found for name in labels_in(label)}, labels)
        return lambda logits: metrics.multi_label_metrics(label_sets(found, labels, multi_hot), logits > 0)
    _require_known(set(found), labels)
    numbers = numbering(labels)
    return lambda logits: metrics.class_metrics(np.array([numbers[label] for label in found]), logits.argmax(1))


def _classification(description: Description, batches: Batches) -> Scorer:
    examples, inputs = _values(batches), []
    score_logits = label_scorer(description, [values["label"] for values in examples])
    for (ids,), values in zip(_sequences(batches), examples, strict=True):
        second = values.get("second_text", len(ids)) if description.spec.embedding.token_types > 1 else len(ids)
        inputs.append(Encoded(ids, [int(at >= second) for at in range(len(ids))]))

    def score(predictor: Predictor) -> Metrics:
        logits = predictor.run(inputs)
        ranking = _reranking(examples, logits[:, 0]) if logits.shape[1] == 1 else {}
        return score_logits(logits) | ranking | {"examples": len(inputs)}

    return score


def _image_classification(description: Description, batches: Batches) -> Scorer:
    score_logits = label_scorer(description, [values["label"] for values in _values(batches)])

    def score(predictor: Predictor) -> Metrics:
        shown = ([image for (image,) in batches.media(step)] for step in range(batches.steps_per_epoch))
        logits = np.concatenate([predictor.run(predictor.reader.read_all(images)) for images in shown])
        return score_logits(logits) | {"examples": len(logits)}

    return score


def _reranking(examples: list[dict[str, Any]], scores: np.ndarray) -> Metrics:
    """Pairs that share their first text are one query's documents."""
    gains = np.array([max(score_of(each["label"]) or number_of(each["label"]) or 0, 0) for each in examples])
    queries = defaultdict(list)
    for at, values in enumerate(examples):
        if "query" in values:
            queries[values["query"]].append(at)
    ranked = [places for places in queries.values() if len(places) > 1 and gains[places].any()]
    each = [metrics.ranking_metrics(gains[places], scores[places]) for places in ranked]
    return metrics.mean_metrics(each) if each else {}


def _tagging(description: Description, batches: Batches) -> Scorer:
    rows, labels = _whole_rows(batches), description.labels
    _require_known({tag for row in rows for tag in row["tags"]}, labels)
    numbers = numbering(labels)
    actual = [[labels[numbers[tag]] for tag in row["tags"]] for row in rows]

    def score(predictor: Predictor) -> Metrics:
        results = predictor.results(predictor.reader.read_all([{"tokens": row["tokens"]} for row in rows]))
        return metrics.entity_metrics(actual, [result["tags"] for result in results]) | {"examples": len(rows)}

    return score


def _answering(description: Description, batches: Batches) -> Scorer:
    rows = _whole_rows(batches)
    actual = [row.pop("answers") for row in rows]

    def score(predictor: Predictor) -> Metrics:
        # As with SQuAD 1.1 and 2.0, the model may decline only if some question has no answer.
        answers = predictor.answer([row | {"handle_impossible_answer": not all(actual)} for row in rows])
        return metrics.answer_metrics(actual, [each.answer for each in answers]) | {"examples": len(rows)}

    return score


def _retrieval(description: Description, batches: Batches) -> Scorer:
    """Each distinct anchor searches all the positives and negatives."""
    documents: dict[tuple[int, ...], int] = {}
    relevant = defaultdict(list)
    for anchor, *others in _sequences(batches):
        places = [documents.setdefault(tuple(ids), len(documents)) for ids in others]
        relevant[tuple(anchor)].append(places[0])

    def score(predictor: Predictor) -> Metrics:
        vectors = predictor.run([Encoded(list(ids)) for ids in (*documents, *relevant)])
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
        corpus, each = vectors[: len(documents)], []
        for query, places in zip(vectors[len(documents) :], relevant.values(), strict=True):
            gains = np.zeros(len(corpus))
            gains[places] = 1
            each.append(metrics.ranking_metrics(gains, corpus @ query))
        return metrics.mean_metrics(each) | {"queries": len(relevant), "documents": len(documents)}

    return score


SCORINGS: dict[str, TaskScoring] = {
    "sequence-classification": TaskScoring(
        lambda model: SCORED if len(model.labels) == 1 else LABELLED, _classification
    ),
    "image-classification": TaskScoring(lambda _: LABELLED_IMAGES, _image_classification),
    "token-classification": TaskScoring(lambda _: TAGGED_ROWS, _tagging),
    "question-answering": TaskScoring(lambda _: QUESTION_ROWS, _answering),
    "embedding": TaskScoring(lambda model: pair_encoder(EmbeddingSettings.read(model.repository).style), _retrieval),
}
