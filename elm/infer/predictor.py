"""The engine of a classifier or an embedder: one forward pass for each input, in batches of similar lengths."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from elm.errors import RequestError
from elm.infer.inputs import Encoded, InputReader
from elm.layers.inputs import Inputs
from elm.models.base import padded_batch, rounded_up
from elm.models.pooling import Pooling


class Classification(NamedTuple):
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

    def classify(self, inputs: Any) -> list[Classification]:
        """One result for each input: a text, token ids, a list of turns, or `{"text": ..., "text_pair": ...}`."""
        self._require("sequence-classification")
        return [self.classification(logits) for logits in self.run(self.reader.read_all(inputs))]

    def embed(self, inputs: Any) -> np.ndarray:
        """One fp32 row for each input."""
        self._require("embedding")
        return self.run(self.reader.read_all(inputs))

    def classification(self, logits: np.ndarray) -> Classification:
        apart = len(logits) == 1 or self.model.description.config.get("problem_type") == "multi_label_classification"
        probs = np.exp(logits - (np.logaddexp(logits, 0) if apart else np.logaddexp.reduce(logits)))
        return Classification(self.model.labels[logits.argmax()], probs.tolist(), logits.tolist())

    def run(self, inputs: Sequence[Encoded]) -> np.ndarray:
        rest, results = sorted(range(len(inputs)), key=lambda at: -len(inputs[at].ids)), dict[int, np.ndarray]()
        while rest:
            count = min(max(self._tokens // rounded_up(len(inputs[rest[0]].ids)), 1), self._rows)
            places, rest = rest[:count], rest[count:]
            types = padded_batch([inputs[at].types or [0] * len(inputs[at].ids) for at in places]).ids
            batch = padded_batch([inputs[at].ids for at in places])._replace(token_types=types)
            with self._lock:
                results.update(zip(places, np.asarray(_predict(self.model, batch, self._pooling)), strict=False))
        return np.stack([results[at] for at in range(len(inputs))])

    def warm_up(self) -> None:
        """Only for one short input. Other shapes compile when they first come."""
        self.run([Encoded([0])])

    def _require(self, task: str) -> None:
        if self.model.task != task:
            raise RequestError(f"The model's task is {self.model.task}. For this, set model.task={task}.")


@jax.jit(static_argnums=2)
def _predict(model: Any, inputs: Inputs, pooling: Pooling | None) -> Array:
    hidden = model.forward(inputs).hidden
    return model.read_out(hidden, inputs) if pooling is None else pooling(hidden, inputs)
