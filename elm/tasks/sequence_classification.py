"""`sequence-classification`: labels or a score for a text or a pair. Reward models and rerankers have one."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from elm.config import RunConfig
from elm.data import Batches, Datasets, RowEncoder
from elm.data.chat.messages import read_text
from elm.data.chat.template import Chat
from elm.data.encoders import TEXT_FIELDS, Example, encode_text, is_cut
from elm.data.labels import ClassName, number_of, read_target, review_labels, score_of
from elm.data.preferences import RANKINGS
from elm.data.rows import Row, read_conversation, shape_of, tools_of
from elm.data.tokens import Tokens, head_of, require_unicode
from elm.errors import CheckpointError, DataError
from elm.evaluate import Metrics, Scores
from elm.evaluate.metrics import mean_metrics, ranking_metrics
from elm.layers.inputs import Context, Inputs, States
from elm.models.base import Model
from elm.models.description import Description
from elm.models.embedder import pool
from elm.models.sentence_transformers import PairSettings
from elm.models.seq2seq import SourceEncoder
from elm.models.transformer import Classifier, Forward, end_token
from elm.ops.runtime import Runtime
from elm.tasks.base import USUAL_TRAINING, Head, Scorer, Starter, sequences_of, values_of
from elm.tasks.classification import (
    Classification,
    ClassPredictor,
    as_classification,
    choose_head,
    label_metric_names,
    label_of,
    label_scorer,
)
from elm.tasks.inputs import Encoded, PairTemplate
from elm.tasks.packing import SHORTEST_TEXT, PackedPredictor
from elm.tasks.predictor import PredictionTask, Predictor
from elm.train.auxiliary import DeviceBatch, inputs_of
from elm.train.objectives.base import EXAMPLE, GroupObjective, Objective, Terms, unpadded


class SequenceClassifier(Classifier):
    def __init__(self, description: Description, runtime: Runtime) -> None:
        pooled = description.spec.head.pooler_activation is not None
        super().__init__(description, runtime, pooler=pooled)
        self.classifier = self.head_layer(len(description.labels), bias=pooled)

    def read_out(self, hidden: Float[Array, "batch seq embed"], inputs: Inputs) -> Float[Array, "batch labels"]:
        return self.through_head("classifier", self.pooled(hidden, inputs), inputs)

    def pooled(self, hidden: Float[Array, "batch seq embed"], inputs: Inputs) -> Float[Array, "batch embed"]:
        spec = self.description.spec
        return pool("mean", hidden, inputs) if spec.head.pools_mean else end_token(hidden, inputs, last=spec.causal)


class Seq2SeqClassifier(SequenceClassifier):
    """The encoder and the decoder both read the text, and the head reads the decoder's end token."""

    def __init__(self, description: Description, runtime: Runtime) -> None:
        super().__init__(description, runtime)
        self.encoder = SourceEncoder(description.spec, runtime)

    def forward(self, inputs: Inputs, states: States | None = None, *, remat: bool = False) -> Forward:
        embedded = self.encoder.embed(self.embedding, inputs)
        encoded = self.encoder(embedded, Context(inputs), None, remat).hidden
        shifted = jnp.where(inputs.positions == 0, self.encoder.spec.start_id, jnp.roll(inputs.ids, 1, axis=1))
        keys = None if inputs.dropout_keys is None else ~inputs.dropout_keys
        target = inputs._replace(ids=shifted, dropout_keys=keys)
        context = Context(target, encoded=encoded, encoded_segment_ids=inputs.segment_ids)
        return self.decode(self.embed(target), context, states, remat=remat)

    def pooled(self, hidden: Float[Array, "batch seq embed"], inputs: Inputs) -> Float[Array, "batch embed"]:
        """A row without an end token is read at its last token."""
        ends = (inputs.ids == self.encoder.spec.end_id) * inputs.segment_ids
        candidates = jnp.where(ends.any(1, keepdims=True), ends, inputs.segment_ids)
        return super().pooled(hidden, inputs._replace(segment_ids=candidates))


class TextClassPredictor(PackedPredictor, ClassPredictor):
    def _forward(self, batch: Inputs) -> np.ndarray:
        return self._call(_by_segment, batch)


def _by_segment(model: SequenceClassifier, inputs: Inputs) -> Float[Array, "batch segments labels"]:
    hidden, segments = model.forward(inputs).hidden, jnp.arange(inputs.ids.shape[1] // SHORTEST_TEXT) + 1

    def pooled(segment: Array) -> Array:
        return model.pooled(hidden, inputs._replace(segment_ids=(inputs.segment_ids == segment).astype(jnp.int32)))

    return model.through_head("classifier", jax.vmap(pooled, out_axes=1)(segments), inputs)


def _encode(scores: bool, row: Row, chat: Chat, max_length: int) -> Iterator[Example]:
    if "tokens" in row and "text" not in row and row.keys() & {"tags", "ner_tags"}:
        raise DataError("This row has tokens with tags. For those, set model.task=token-classification.")
    label = label_of(row, "A classifier reads text or messages, with a label")
    # A head with one logit learns the classes' numbers, whatever their names.
    is_binary = scores and isinstance(label, ClassName) and len(label.names) == 2
    values: dict[str, Any] = {"label": read_target(label.number if is_binary else label)}
    if shape_of(row) != "text":
        ids = np.array(chat.rendered_ids(read_conversation(row), tools_of(row), max_length), np.int32)
        ids, cut = ids[:max_length], len(ids) > max_length
    elif pair := read_text(row.get("text_pair", ""), "text_pair"):
        ids, values["second_text"], cut = _encode_text_pair(read_text(row["text"], "text"), pair, chat, max_length)
        values["query"] = hashlib.sha256(ascii(row["text"]).encode()).hexdigest()[:16]
    elif (text := read_text(row["text"], "text")).strip():
        ids, cut = encode_text(text, chat, max_length).ids, is_cut(text, chat, max_length)
    else:
        return
    if len(ids):
        yield Example((Tokens(ids, np.ones(len(ids), bool)),), values, cut=cut)


def _encode_text_pair(first: str, second: str, chat: Chat, max_length: int) -> tuple[np.ndarray, int, bool]:
    """Return the ids, the index at which token type 1 starts, and whether the longer text was truncated."""
    texts = [require_unicode(head_of(chat.tokenizer, text, max_length)) for text in (first, second)]
    encode = partial(chat.tokenizer, *texts, return_token_type_ids=True, verbose=False)
    encoded = encode()
    if cut := len(encoded["input_ids"]) > max_length:
        encoded = encode(truncation=True, max_length=max_length)
        chat.tokenizer.backend_tokenizer.no_truncation()  # It would be saved with the tokenizer.
    ids = np.array(encoded["input_ids"][:max_length], np.int32)
    return ids, [*encoded["token_type_ids"], 1].index(1), cut


_FIELDS = ("label", "text_pair", *TEXT_FIELDS)
LABELLED = RowEncoder("labelled", partial(_encode, False), _FIELDS, review=review_labels, truncates=True)
SCORED = RowEncoder("scored", partial(_encode, True), _FIELDS, review=review_labels, truncates=True)


class Ranking(GroupObjective):
    """The chosen sequence's share of a softmax over scores. For pairs, that is the Bradley-Terry loss."""

    encoder = RANKINGS
    rows_per_example = 2
    metrics = ("accuracy", "margin")

    def labels(self, description: Description) -> tuple[str, ...]:
        return description.labels if len(description.labels) == 1 else ("reward",)

    def __call__(self, model: SequenceClassifier, batch: DeviceBatch, remat: bool) -> Terms:
        present, tokens = batch["present"], inputs_of(batch)
        output = model.forward(tokens, remat=remat)
        scores = jnp.where(present, model.read_out(output.hidden, tokens).reshape(present.shape), -1e9)
        margin = scores[:, 0] - scores[:, 1:].max(1)
        losses, margin = (jnp.where(present[:, 0], x, 0) for x in (-jax.nn.log_softmax(scores)[:, 0], margin))
        values = {"accuracy": margin > 0, "margin": margin}
        examples = {EXAMPLE: batch[EXAMPLE], **values, "loss": losses} if EXAMPLE in batch else {}
        return Terms(losses.sum(), {name: x.sum() for name, x in values.items()}, output.balance_loss, examples)


class SequenceClassification(PredictionTask):
    name = metrics_name = "sequence-classification"
    model = SequenceClassifier
    objectives = MappingProxyType({"classification": partial(Classification, LABELLED), "reward": Ranking})
    predictor = TextClassPredictor
    routes = ("/classify", "/v1/rerank")
    starter = Starter(
        'Rows hold "text" or "messages", and "label": a class, a list of classes or a number.',
        {"trainer_type": "classification", **USUAL_TRAINING},
    )
    class_endings = ("ForSequenceClassification",)
    head = ("pooler", "pooler_norm", "classifier")
    has_labels = True
    peft_type = "SEQ_CLS"
    pipeline_tag = "text-classification"

    def model_class(self, description: Description) -> type[Model]:
        return self.model if description.spec.encoder is None else Seq2SeqClassifier

    def training_config(self, config: RunConfig, description: Description) -> RunConfig:
        return as_classification(config)

    def objective(self, config: RunConfig, description: Description) -> Objective:
        objective, conventions = super().objective(config, description), config.trainer.conventions
        has_one_logit = len(description.labels) == 1 and conventions.detects_problem_type
        return Classification(SCORED, True) if has_one_logit and isinstance(objective, Classification) else objective

    def fit_head(
        self, config: RunConfig, description: Description, objective: Objective, chat: Chat, datasets: Datasets
    ) -> Head:
        if not isinstance(objective, Classification):
            return Head(objective, description.labels)
        head = choose_head(config, description, objective, datasets)
        if config.trainer.conventions.strict_checks:
            _require_plain_pairs(chat, replace(description, labels=head.labels))
        return head

    def end_ids(self, chat: Chat, batches: Batches) -> frozenset[int]:
        return frozenset(ids[-1] for ids in unpadded(batches[0]) if ids)

    def eval_encoder(self, config: RunConfig, description: Description) -> RowEncoder:
        return SCORED if len(description.labels) == 1 else LABELLED

    def scorer(self, description: Description, chat: Chat, batches: Batches) -> Scorer:
        _require_plain_pairs(chat, description)
        examples, inputs = values_of(batches), []
        score_logits = label_scorer(description, [values["label"] for values in examples])
        for (ids,), values in zip(sequences_of(batches), examples, strict=True):
            second = values.get("second_text", len(ids)) if description.spec.embedding.token_types > 1 else len(ids)
            inputs.append(Encoded(ids, [int(position >= second) for position in range(len(ids))]))

        def score(predictor: Predictor) -> Scores:
            logits = predictor.run(inputs)
            metrics, samples = score_logits(logits)
            if logits.shape[1] == 1 and (queries := _reranking(examples, logits[:, 0])):
                metrics |= mean_metrics(list(queries.values()))
                for index, ranking in queries.items():
                    samples[index]["scores"] |= ranking
            texts = (chat.tokenizer.decode(encoded.ids, skip_special_tokens=True) for encoded in inputs)
            return Scores(metrics, samples).with_prompts(texts)

        return score

    def metric_names(self, description: Description, batches: Batches) -> list[str]:
        examples = values_of(batches)
        queries = _reranking(examples, np.zeros(len(examples))) if len(description.labels) == 1 else {}
        return [*label_metric_names(description, batches), *next(iter(queries.values()), ())]


def _reranking(examples: list[dict[str, Any]], scores: np.ndarray) -> dict[int, Metrics]:
    """Return each query's ranking metrics, under its first example. Pairs that share their first text are a query."""
    gains = np.array([max(score_of(row["label"]) or number_of(row["label"]) or 0, 0) for row in examples])
    queries = defaultdict(list)
    for index, values in enumerate(examples):
        if "query" in values:
            queries[values["query"]].append(index)
    ranked = [indices for indices in queries.values() if len(indices) > 1 and gains[indices].any()]
    return {indices[0]: ranking_metrics(gains[indices], scores[indices]) for indices in ranked}


def _require_plain_pairs(chat: Chat, description: Description) -> None:
    """Refuse a cross-encoder that formats its pairs, as training and scoring only join them with the tokenizer."""
    if len(description.labels) != 1:
        return
    settings = PairSettings.read(description.checkpoint)
    template = PairTemplate.find(chat, settings, required=bool(settings.uses_template))
    if template or settings.prompt or settings.lower_case:
        form = "a chat template" if template else "a default prompt" if settings.prompt else "do_lower_case"
        raise CheckpointError(
            f"The cross-encoder {description.checkpoint.name} reads its pairs with {form}. "
            "elm can rerank with it, but cannot train or evaluate it."
        )


TASK = SequenceClassification()
