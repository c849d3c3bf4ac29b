"""The engine of the tasks that write no text: one forward pass for each input, in batches of similar lengths."""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from elm.data.batches import pack
from elm.errors import RequestError
from elm.infer.cancellation import raise_if_cancelled
from elm.infer.inputs import Encoded, InputReader
from elm.infer.reranking import read_candidates, relevance
from elm.infer.spans import Answer, Entity, Windowed, find_answer, find_entities
from elm.layers.inputs import Inputs
from elm.models.base import padded_batch, rounded_up
from elm.models.detection import MULTI_LABEL, REGRESSION
from elm.models.pooling import Pooling
from elm.ops.finite import not_finite

SHORTEST_TEXT = 8
"""A shorter one takes this much room, which bounds the texts in a row."""
_SHORTEST_FULL_ROW = 128


def packed_batches(
    inputs: Sequence[Encoded], max_rows: int, max_tokens: int
) -> Iterator[tuple[Inputs, list[np.ndarray]]]:
    """Each batch, and for each of its rows the inputs that are its segments."""
    lengths = np.array([max(len(each.ids), SHORTEST_TEXT) for each in inputs])
    length = rounded_up(int(max(lengths.max(), min(lengths.sum(), _SHORTEST_FULL_ROW, max_tokens))))
    members, bounds = pack(lengths, length)
    rows, size = np.split(members, bounds[1:-1]), max(min(max_tokens // length, max_rows), 1)
    size = 1 << (size.bit_length() - 1)
    for start in range(0, len(rows), size):
        yield _batch(inputs, rows[start : start + size], length), rows[start : start + size]


def _batch(inputs: Sequence[Encoded], rows: list[np.ndarray], length: int) -> Inputs:
    arrays: Any = np.zeros((4, 1 << (len(rows) - 1).bit_length(), length), np.int32)
    ids, positions, segment_ids, token_types = arrays
    for row, members in enumerate(rows):
        start = 0
        for segment, text in enumerate((inputs[at] for at in members), 1):
            place = row, slice(start, start + len(text.ids))
            ids[place] = text.ids
            positions[place] = np.arange(len(text.ids))
            segment_ids[place] = segment
            token_types[place] = text.types or 0
            start += len(text.ids)
    return Inputs(ids, positions, segment_ids, token_types)


class ClassPrediction(NamedTuple):
    label: str
    probs: list[float]
    """A softmax. With one label or `multi_label_classification`, each logit's sigmoid."""
    logits: list[float]


class Predictor:
    def __init__(self, model: Any, reader: InputReader, pooling: Pooling | None, rows: int, tokens: int) -> None:
        """One pass takes at most so many `rows` and, unless one input is longer, `tokens`."""
        self.model, self.reader, self.tokenizer = model, reader, reader.chat.tokenizer
        self._pooling, self._rows, self._tokens = pooling, rows, tokens
        self._lock = threading.Lock()

    def classify(self, inputs: Any) -> list[ClassPrediction]:
        """One result for each input: a text, token ids, a list of turns, or `{"text": ..., "text_pair": ...}`."""
        self._require("sequence-classification")
        return [self.classification(logits) for logits in self.run(self.reader.read_all(inputs))]

    def embed(self, inputs: Any, prompt_name: str | None = None) -> np.ndarray:
        """One fp32 row for each input. `prompt_name` picks one of the checkpoint's prompts."""
        self._require("embedding")
        return self.run(self.reader.read_all(inputs, prompt_name))

    def rerank(self, query: str, documents: Sequence[str]) -> np.ndarray:
        """Each document's relevance, in the documents' order."""
        description = self.model.description
        return relevance(description, self.run(read_candidates(self.reader, description, query, documents)))

    def tag(self, inputs: Any) -> list[list[Entity]]:
        """The entities of each input: a text, or `{"tokens": [...]}`."""
        self._require("token-classification")
        return [find_entities(*each, self.model.labels)[0] for each in self._by_window(self.reader.read_all(inputs))]

    def answer(self, inputs: Any) -> list[Answer]:
        """One for each `{"question": ..., "context": ...}`."""
        self._require("question-answering")
        return [find_answer(*each) for each in self._by_window(self.reader.read_all(inputs))]

    def results(self, inputs: Sequence[Any]) -> list[dict[str, Any]]:
        """The task's result for each of the reader's inputs, ready for JSON."""
        if self.model.task == "embedding":
            return [{"embedding": vector.tolist()} for vector in self.run(inputs)]
        if self.model.task == "question-answering":
            return [find_answer(*each)._asdict() for each in self._by_window(inputs)]
        if self.model.task == "token-classification":
            return [self._tagged(*each) for each in self._by_window(inputs)]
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

    def run(self, inputs: Sequence[Encoded]) -> np.ndarray:
        """A vector or the logits of each input."""
        return np.stack(self._outputs(inputs))

    def warm_up(self) -> None:
        """Only for one short input. Other shapes compile when they first come."""
        self._by_place([Encoded([0])])

    def _outputs(self, inputs: Sequence[Encoded]) -> list[np.ndarray]:
        outputs = self._by_place(inputs)
        if not all(np.isfinite(output).all() for output in outputs.values()):
            raise not_finite("outputs", self.model.runtime.dtype)
        return [outputs[at] for at in range(len(inputs))]

    def _by_place(self, inputs: Sequence[Encoded]) -> dict[int, np.ndarray]:
        return dict(self._padded(inputs) if self._pooling is None else self._packed(inputs))

    def _padded(self, inputs: Sequence[Encoded]) -> Iterator[tuple[int, np.ndarray]]:
        rest = sorted(range(len(inputs)), key=lambda at: -len(inputs[at].ids))
        while rest:
            count = min(max(self._tokens // rounded_up(len(inputs[rest[0]].ids)), 1), self._rows)
            places, rest = rest[:count], rest[count:]
            types = padded_batch([inputs[at].types or [0] * len(inputs[at].ids) for at in places]).ids
            batch = padded_batch([inputs[at].ids for at in places])._replace(token_types=types)
            yield from zip(places, self._forward(batch), strict=False)

    def _packed(self, inputs: Sequence[Encoded]) -> Iterator[tuple[int, np.ndarray]]:
        for batch, rows in packed_batches(inputs, self._rows, self._tokens):
            for places, vectors in zip(rows, self._forward(batch), strict=False):
                yield from zip(places.tolist(), vectors[: len(places)].copy(), strict=True)

    def _forward(self, batch: Inputs) -> np.ndarray:
        return self._call(_predict, batch, self._pooling)

    def _call(self, function: Callable[..., Array], *arguments: Any) -> np.ndarray:
        """One pass at a time, since each takes the whole device."""
        with self._lock:
            raise_if_cancelled()
            return np.asarray(function(self.model, *arguments))

    def _by_window(self, inputs: Sequence[Windowed]) -> list[tuple[Windowed, list[np.ndarray]]]:
        """Each input with the logits of its windows."""
        typed = self.model.description.spec.embedding.token_types > 1
        framed = (each.passage.framed(window) for each in inputs for window in each.windows)
        logits = iter(self._outputs([Encoded(ids, types if typed else None) for ids, types in framed]))
        return [(each, [next(logits) for _ in each.windows]) for each in inputs]

    def _tagged(self, text: Windowed, logits: list[np.ndarray]) -> dict[str, Any]:
        entities, tags = find_entities(text, logits, self.model.labels)
        return {"entities": [entity._asdict() for entity in entities]} | ({} if text.words is None else {"tags": tags})

    def _require(self, task: str) -> None:
        if self.model.task != task:
            raise RequestError(f"The model's task is {self.model.task}. For this, set model.task={task}.")


@jax.jit(static_argnums=2)
def _predict(model: Any, inputs: Inputs, pooling: Pooling | None) -> Array:
    hidden = model.forward(inputs).hidden
    if pooling is None:
        return model.read_out(hidden, inputs)
    rows, length = inputs.ids.shape
    return pooling(model, hidden, inputs, length // SHORTEST_TEXT).reshape(rows, length // SHORTEST_TEXT, -1)
