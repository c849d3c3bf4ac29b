"""The engine of the tasks that generate no text: one forward pass for each input, in batches of similar lengths."""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree

from elm.config import InferenceConfig, RunConfig
from elm.data.answers import with_absolute_media
from elm.data.rows import Row
from elm.errors import ConfigError, RequestError
from elm.infer.batch_files import InputRow
from elm.infer.capacity import longest_request
from elm.layers.inputs import Inputs
from elm.models.base import Model, padded_batch, rounded_up
from elm.models.description import REGRESSION, Description
from elm.models.sentence_transformers import score_activation
from elm.models.transformer import Classifier
from elm.ops.runtime import not_finite
from elm.process import cpu_count
from elm.tasks.base import EnginePlan, ResolveGeneration, Task, unused_setting
from elm.tasks.inputs import Encoded, InputReader, raise_if_cancelled, scores_pairs

_BATCHED_TOKENS = 8192
# A CPU is at full speed with this many. Small passes stay in its cache, and leave few rows empty.
_TOKENS_PER_CORE = 512

# A row may hold its right answer under the name of a result's field. The output keeps that under another name.
_REFERENCES = {
    "label": "reference",
    **{name: f"reference_{name}" for name in ("labels", "score", "tags", "entities", "answer")},
}


class Predictor:
    """What `elm.build_engine` returns for a model that gives scores or vectors.

    Each task's subclass implements one of `classify`, `embed`, `tag` and `answer`. The others raise `RequestError`.
    They take one input or a list of them, and return a result for each in order. Threads may share a predictor.

    Example:
        engine = elm.build_engine("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
        engine.classify(["A fine film."])[0].label
    """

    def __init__(self, model: Model, reader: InputReader, rows: int, tokens: int | None) -> None:
        """One pass takes at most `rows` rows and, unless one input is longer, `tokens` tokens."""
        self.model, self.reader, self.tokenizer = model, reader, reader.chat.tokenizer
        if tokens is None and model.runtime.layout.platform == "cpu":
            tokens = min(_BATCHED_TOKENS, _TOKENS_PER_CORE * cpu_count())
        self._rows, self._tokens = rows, tokens or _BATCHED_TOKENS
        self._lock = threading.Lock()
        # Flattening a model takes as long as a small one's pass, so it is done once.
        self._weights, self._structure = jax.tree.flatten(model)

    def classify(self, inputs: Any) -> list[Any]:
        raise self._needs("sequence-classification")

    def embed(self, inputs: Any, prompt_name: str | None = None) -> np.ndarray:
        raise self._needs("embedding")

    def tag(self, inputs: Any) -> list[Any]:
        raise self._needs("token-classification")

    def answer(self, inputs: Any) -> list[Any]:
        raise self._needs("question-answering")

    def rerank(self, query: str, documents: Sequence[str]) -> np.ndarray:
        """Return each document's relevance to the query, in the documents' order.

        Example:
            scores = engine.rerank("How do bees find flowers?", ["By scent and colour.", "Rome is in Italy."])
        """
        return self.relevance(self.run(self.read_candidates(query, documents)))

    def read_candidates(self, query: str, documents: Sequence[str], cut_at: int | None = None) -> list[Encoded]:
        """Encode the inputs of `rerank`. With `cut_at`, the document of a longer input is truncated."""
        is_list = not isinstance(documents, str) and bool(documents)
        if not is_list or not all(isinstance(text, str) for text in (query, *documents)):
            raise RequestError("Reranking takes a query and a list of documents, all of them texts.", "documents")
        return self._candidates(query, documents, cut_at)

    def relevance(self, outputs: np.ndarray) -> np.ndarray:
        """Turn the outputs for `read_candidates` into scores."""
        description = self.model.description
        usual = "Identity" if description.config.get("problem_type") == REGRESSION else "Sigmoid"
        name, logits = score_activation(description.checkpoint, description.config) or usual, outputs[:, 0]
        if name.endswith("Identity"):
            return logits
        if name.endswith("Sigmoid"):
            return np.exp(-np.logaddexp(0, -logits))
        raise RequestError(f"The checkpoint passes its scores through {name}. elm computes Identity and Sigmoid.")

    def results(self, inputs: Sequence[Any]) -> list[dict[str, Any]]:
        """Return the task's result for each of the reader's inputs, ready for JSON."""
        raise NotImplementedError

    def run(self, inputs: Sequence[Encoded]) -> np.ndarray:
        """Return the embedding or the logits of each input."""
        return np.stack(self._outputs(inputs))

    def warm_up(self) -> None:
        """Compile the pass for one short input. Other shapes compile on first use."""
        self._by_index([Encoded([0])])

    def _outputs(self, inputs: Sequence[Encoded]) -> list[np.ndarray]:
        outputs = self._by_index(inputs)
        if not all(np.isfinite(output).all() for output in outputs.values()):
            raise not_finite("outputs", self.model.runtime.dtype)
        return [outputs[index] for index in range(len(inputs))]

    def _candidates(self, query: str, documents: Sequence[str], cut_at: int | None) -> list[Encoded]:
        if not scores_pairs(self.model.description):
            raise RequestError("Reranking needs an embedder, or a classifier with one label.")
        return [self.reader.read_pair(query, document, cut_at) for document in documents]

    def _by_index(self, inputs: Sequence[Encoded]) -> dict[int, np.ndarray]:
        """Return each output under its input's index. Inputs of similar lengths share a padded batch."""
        outputs: dict[int, np.ndarray] = {}
        rest = sorted(range(len(inputs)), key=lambda index: -len(inputs[index].ids))
        while rest:
            count = min(max(self._tokens // rounded_up(len(inputs[rest[0]].ids)), 1), self._rows)
            indices, rest = rest[:count], rest[count:]
            types = padded_batch([inputs[index].types or [0] * len(inputs[index].ids) for index in indices]).ids
            batch = padded_batch([inputs[index].ids for index in indices])._replace(token_types=types)
            outputs |= zip(indices, self._forward(batch), strict=False)
        return outputs

    def _forward(self, batch: Inputs) -> np.ndarray:
        return self._call(_read_out, batch)

    def _call(self, function: Callable[..., Array], inputs: PyTree, *static: Hashable) -> np.ndarray:
        """Run `function(model, inputs, *static)`, compiled. One pass runs at a time, as it takes the whole device."""
        with self._lock:
            raise_if_cancelled()
            return np.asarray(_apply(self._weights, inputs, self._structure, function, static))

    def _needs(self, task: str) -> RequestError:
        return RequestError(f"The model's task is {self.model.task}. For this, set model.task={task}.")


@jax.jit(static_argnums=(2, 3, 4))
def _apply(weights: PyTree, inputs: PyTree, structure: Any, function: Callable[..., Array], static: tuple) -> Array:
    return function(structure.unflatten(weights), inputs, *static)


def _read_out(model: Classifier, inputs: Inputs) -> Array:
    return model.scores(inputs)


@dataclass(frozen=True)
class PredictorPlan:
    predictor: Callable[[Model, InputReader, int, int | None], Predictor]
    reader: InputReader
    inference: InferenceConfig

    def build(self, model: Model) -> Predictor:
        return self.predictor(model, self.reader, self.inference.seqs, self.inference.max_num_batched_tokens)


class PredictionTask(Task):
    """A task whose model takes one forward pass for each input. A new route returns `Predictor.results`."""

    generates = False
    predictor: type[Predictor]
    reader: type[InputReader] = InputReader

    def resolve_engine(self, config: RunConfig, model: Model, generation: ResolveGeneration) -> EnginePlan:
        return resolve_predictor(config, model.description, self.predictor, self.reader)


def resolve_predictor(
    config: RunConfig, description: Description, predictor: Callable[..., Predictor], reader: Callable[..., InputReader]
) -> PredictorPlan:
    name = description.task.name
    if (hosts := jax.process_count()) > 1:
        raise ConfigError(f"A model for {name} runs on one host, but this job has {hosts}. Start one on each.")
    _refuse_generation_settings(config, "reranking" if description.is_decoder else name)
    chat = description.task.load_chat(config.model, description)
    length = longest_request(config.inference, description.spec)
    return PredictorPlan(predictor, reader(chat, description, length), config.inference)


def _refuse_generation_settings(config: RunConfig, task: str) -> None:
    for key in ("speculation", "decode_steps", "num_pages", "hbm_utilization", "page_size", "extra_stops"):
        if getattr(config.inference, key) not in (None, InferenceConfig.model_fields[key].default):
            raise unused_setting(task, f"inference.{key}")
    if config.inference.adapters:
        raise ConfigError(
            f"is for models that continue a prompt, but this is {task}. Use model.adapter.", "inference.adapters"
        )
    if config.quantization is not None and config.quantization.kv_cache is not None:
        raise unused_setting(task, "quantization.kv_cache")


@dataclass(frozen=True)
class PredictorAnswerer:
    """Adds the task's result to each row of a file."""

    reader: InputReader
    labels: Sequence[str]
    is_table: bool
    """A table gets a column for each class's probability."""
    for_training: bool

    @property
    def media(self) -> Sequence[str]:
        return self.reader.media_fields

    def read(self, row: InputRow) -> tuple[Row, Any]:
        output = with_absolute_media(row.written, row.fields, row.fields.folder) if self.for_training else row.written
        return dict(output), self.reader.read_row(row.fields)

    def answer(self, engine: Predictor, questions: Iterable[tuple[Row, Any]]) -> Iterator[list[Row]]:
        rows = list(questions)
        for (row, _), result in zip(rows, engine.results([given for _, given in rows]), strict=True):
            yield self._rows(row, result)

    def stand_in(self, question: tuple[Row, Any], index: int) -> list[Row]:
        return self._rows(question[0], {"label": self.labels[index % len(self.labels)]} if self.labels else {})

    def _rows(self, row: Row, result: Row) -> list[Row]:
        kept = {new: row[name] for name, new in _REFERENCES.items() if name in row and name in result}
        if "probs" in result and self.is_table:
            result |= dict(zip((f"prob_{label}" for label in self.labels), result.pop("probs"), strict=True))
        return [row | result | kept]
