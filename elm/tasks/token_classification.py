"""`token-classification`: a tag for each word, and the entities that the tags mark."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from elm.config import RunConfig
from elm.console import notice, warn
from elm.data import Batch, Batches, Datasets, RowEncoder
from elm.data.chat.template import Chat
from elm.data.encoders import Example
from elm.data.labels import numbering, read_label
from elm.data.notes import note
from elm.data.rows import Row, read_list, require
from elm.data.tokens import Span, Tokens
from elm.errors import DataError, RequestError
from elm.evaluate import Metrics, Sample, Scores
from elm.evaluate.metrics import share
from elm.layers.inputs import Inputs
from elm.models.description import Description
from elm.models.transformer import Classifier
from elm.ops.runtime import Runtime
from elm.tasks.base import USUAL_TRAINING, Head, Scorer, Starter, values_of
from elm.tasks.classification import choose_labels, confusion, require_known, splits_of
from elm.tasks.passages import Passage, Windowed, WindowPredictor, WindowReader, softmax, whole_rows_of
from elm.tasks.predictor import PredictionTask, Predictor
from elm.train.auxiliary import DeviceBatch, inputs_of
from elm.train.batch_source import Prepared
from elm.train.objectives.base import Loss, Objective, StepContext, Terms, for_each_token

OUTSIDE = "O"
_FIELDS = ("tokens", "tags")


class TokenClassifier(Classifier):
    def __init__(self, description: Description, runtime: Runtime) -> None:
        super().__init__(description, runtime, pooler=description.spec.head.pooler_norm is not None)
        self.token_classifier = self.head_layer(len(description.labels), bias=True)

    def read_out(self, hidden: Float[Array, "batch seq embed"], inputs: Inputs) -> Float[Array, "batch seq labels"]:
        return self.through_head("token_classifier", hidden, inputs)


class Tag(NamedTuple):
    kind: str | None
    """The entity's type, or None outside any."""
    open: bool
    """Whether the next word may continue its entity."""
    follows: bool
    """Whether it may continue the entity of the word before."""


def parse_tag(tag: str) -> Tag:
    """Parse a tag in IOB, IOBES or BILOU. A tag without a prefix is read as if it had `I-`."""
    if tag == OUTSIDE:
        return Tag(None, False, False)
    prefix, kind = (tag[0], tag[2:]) if tag[0] in "BIESLU" and tag[1:2] in ("-", "") else ("I", tag)
    return Tag(kind, prefix in "BI", prefix in "IEL")


def entities_of(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """Return each entity's type, first word and last word. As in CoNLL's scoring, `I-` may begin an entity."""
    entities: list[tuple[str, int, int]] = []
    before = parse_tag(OUTSIDE)
    for index, tag in enumerate(map(parse_tag, tags)):
        if tag.kind is not None:
            continues = before.open and tag.follows and before.kind == tag.kind
            entities.append((tag.kind, entities.pop()[1] if continues else index, index))
        before = tag
    return entities


def read_words(tokens: Any) -> list[str]:
    words = read_list(tokens, "tokens")
    if wrong := [word for word in words if not isinstance(word, str)]:
        raise DataError(f"tokens must be words, but holds {wrong[0]!r:.40}.")
    return words


def joined(words: Sequence[str]) -> tuple[str, list[Span]]:
    """Join the words, so that each is tokenized as in running text. Return the text and the words' spans."""
    starts = accumulate((len(word) + 1 for word in words), initial=0)
    return " ".join(words), [(start, start + len(word)) for start, word in zip(starts, words, strict=False)]


def _encode(keep_rows: bool, row: Row, chat: Chat, max_length: int) -> Iterator[Example]:
    """Put each word's tag on its first token. A long row gives several windows."""
    field = "ner_tags" if "ner_tags" in row and "tags" not in row else "tags"
    require(row, ["tokens", field], "Token classification reads tokens, with tags")
    words, tags = read_words(row["tokens"]), [read_label(tag, "A tag") for tag in read_list(row[field], field)]
    if len(words) != len(tags):
        raise DataError(f"This row has {len(words)} tokens and {len(tags)} tags. Each token needs one.")
    if "-100" in tags:
        raise DataError("A tag is -100. Give whole words with a tag each: elm aligns them with the model's tokens.")
    text, spans = joined(words)
    if not text.strip():
        return
    passage = Passage.of(chat.tokenizer, text)
    pieces = (passage.tokens_of(start, end) if start < end else () for start, end in spans)
    tag_at = {tokens[0]: tag for tokens, tag in zip(pieces, tags, strict=True) if tokens}
    if len(tag_at) < len(tags):
        note("A word has no token of its own, so its tag is not trained.")
    kept = {"row": {"tokens": words, "tags": tags}} if keep_rows else {}
    for window in passage.windows(max_length, overlap=0):
        if tagged := [token for token in window if token in tag_at]:
            ids = np.array(passage.framed(window)[0], np.int32)
            places = [passage.lead + token - window.start for token in tagged]
            values = {"places": places, "tags": [tag_at[token] for token in tagged]}
            yield Example((Tokens(ids, np.isin(np.arange(len(ids)), places)),), values | kept)
            kept = {}


TAGGED = RowEncoder("tagged", partial(_encode, False), _FIELDS, splits=True)
TAGGED_ROWS = RowEncoder("tagged rows", partial(_encode, True), _FIELDS, splits=True)
"""The same examples as `TAGGED`, but the first of each row also holds that `row`, for scoring."""


@dataclass(frozen=True)
class Tagging(Objective):
    """Cross-entropy at the first token of each word, with accuracy and entity F1."""

    loss: Loss | None = None
    """A custom loss that replaces the cross-entropy."""

    encoder = TAGGED
    metrics = ("accuracy", "f1")
    has_confusion = True

    def prepare(self, context: StepContext, batches: Batches, step: int) -> Prepared:
        batch, numbers = batches[step], numbering(context.model.labels)
        tags, tagged = np.zeros_like(batch["input_ids"]), np.zeros_like(batch["trained"])
        for row, values in enumerate(batches.values(step)):
            tags[row, values["places"]] = [numbers[tag] for tag in values["tags"]]
            tagged[row, values["places"]] = True
        return Prepared(batch | {"tags": tags, "trained": tagged})

    def largest_batch(self, context: StepContext) -> Batch:
        batch = super().largest_batch(context)
        return batch | {"tags": batch["input_ids"]}

    def __call__(self, model: TokenClassifier, batch: DeviceBatch, remat: bool) -> Terms:
        inputs, tags, tagged = inputs_of(batch), batch["tags"], batch["trained"]
        logits = model.read_out(model.forward(inputs, remat=remat).hidden, inputs)
        log_probs = jnp.take_along_axis(jax.nn.log_softmax(logits), tags[..., None], -1)[..., 0]
        predicted = logits.argmax(-1)
        actual, found = (_entities(ids, tagged, model.labels) for ids in (tags, predicted))
        counts = jnp.stack([((actual == found) & (actual >= 0)).sum(), (actual >= 0).sum() + (found >= 0).sum()])
        metrics = {"accuracy": (tagged & (predicted == tags)).sum(), "counts": counts}
        losses = -log_probs if self.loss is None else for_each_token(self.loss, logits, tags)
        return Terms(jnp.where(tagged, losses, 0).sum(), metrics | confusion(tags, logits, tagged))

    def report(self, means: Mapping[str, Any]) -> dict[str, float]:
        metrics = dict(means)
        true_positives, total = metrics.pop("counts")
        return super().report(metrics | {"f1": 2 * true_positives / total if total else 0})


def _entities(tags: Array, tagged: Array, labels: Sequence[str]) -> Array:
    """Return, at each entity's last word, a number that encodes its first word and its type, and elsewhere -1."""
    kinds, is_open, follows = zip(*map(parse_tag, (*labels, OUTSIDE)), strict=True)
    numbers = {kind: index for index, kind in enumerate(kinds)} | {None: -1}
    # The words are moved together, and what is left of the row is outside any entity.
    words = jnp.take_along_axis(jnp.where(tagged, tags, len(labels)), jnp.argsort(~tagged, stable=True), 1)
    kind = jnp.array([numbers[name] for name in kinds])[words]
    joins = jnp.array(is_open)[words[:, :-1]] & jnp.array(follows)[words[:, 1:]] & (kind[:, :-1] == kind[:, 1:])
    first = jax.lax.cummax(jnp.where(jnp.pad(joins, ((0, 0), (1, 0))), 0, jnp.arange(words.shape[1])), axis=1)
    is_last = (kind >= 0) & ~jnp.pad(joins, ((0, 0), (0, 1)))
    return jnp.where(is_last, first * len(kinds) + kind, -1)


class Entity(NamedTuple):
    """An entity in a text. `entity_group` is its type, such as PER, and `word` is `text[start:end]`."""

    entity_group: str
    word: str
    start: int
    end: int
    score: float
    """The mean probability of its words' tags."""


class TagReader(WindowReader):
    def windowed(self, given: Any) -> Windowed:
        is_split = isinstance(given, Mapping) and given.keys() == {"tokens"}
        if not is_split and not isinstance(given, str):
            raise RequestError("An input is a text, or `tokens` with a list of words.", "input")
        text, words = joined(read_words(given["tokens"])) if is_split else (given, None)
        passage = Passage.of(self.chat.tokenizer, text)
        return Windowed(passage, passage.windows(self.max_length), words)

    def read_row(self, row: Row) -> Any:
        return self.read({"tokens": row["tokens"]}) if "tokens" in row else super().read_row(row)


class TagPredictor(WindowPredictor):
    def tag(self, inputs: Any) -> list[list[Entity]]:
        """Return the entities of each input, which is a text or `{"tokens": [...]}`.

        Example:
            [(entity.word, entity.entity_group) for entity in engine.tag("Ada lives in London.")[0]]
        """
        return [find_entities(*text, self.model.labels)[0] for text in self._by_window(self.reader.read_all(inputs))]

    def results(self, inputs: Sequence[Any]) -> list[dict[str, Any]]:
        return [self._tagged(*text) for text in self._by_window(inputs)]

    def _tagged(self, text: Windowed, logits: list[np.ndarray]) -> dict[str, Any]:
        entities, tags = find_entities(text, logits, self.model.labels)
        return {"entities": [entity._asdict() for entity in entities]} | ({} if text.words is None else {"tags": tags})


def find_entities(
    text: Windowed, logits: Sequence[np.ndarray], labels: Sequence[str]
) -> tuple[list[Entity], list[str]]:
    """Return the entities and each word's tag, which is its first token's. `logits` has an array for each window."""
    passage, probs = text.passage, softmax(_joined_windows(text, logits), axis=-1)
    words = _words(passage) if text.words is None else text.words
    pieces = [passage.tokens_of(start, end) if start < end else range(0) for start, end in words]
    tags = [labels[probs[tokens[0]].argmax()] if tokens else OUTSIDE for tokens in pieces]
    entities = []
    for kind, first, last in entities_of(tags):
        start, end = words[first][0], words[last][1]
        score = np.mean([probs[tokens[0]].max() for tokens in pieces[first : last + 1]])
        entities.append(Entity(kind, passage.text[start:end], start, end, float(score)))
    return entities, tags


def _joined_windows(text: Windowed, logits: Sequence[np.ndarray]) -> np.ndarray:
    """Join windows in the middle of their overlap, so that each token has context on both sides."""
    windows, parts = text.windows, []
    seams = [(before.stop + after.start) // 2 for before, after in pairwise(windows)]
    for window, scores, start, stop in zip(windows, logits, [0, *seams], [*seams, windows[-1].stop], strict=True):
        shift = text.passage.lead - window.start
        parts.append(scores[start + shift : stop + shift])
    return np.concatenate(parts)


def _words(passage: Passage) -> list[Span]:
    """Return the spans of the tokenizer's words, with punctuation split off."""
    words: list[Span] = []
    before = None
    for token, word_id in enumerate(passage.word_ids):
        start, end = passage.characters_of(token, token)
        if start == end:
            continue
        is_mark = all(unicodedata.category(character)[0] == "P" for character in passage.text[start:end])
        # The bytes of one character may be several tokens.
        if words and (start < words[-1][1] or (start == words[-1][1] and word_id == before and not is_mark)):
            start = words.pop()[0]
        words.append((start, end))
        before = None if is_mark else word_id
    return words


def entity_metrics(actual: Sequence[Sequence[str]], predicted: Sequence[Sequence[str]]) -> Metrics:
    """An entity is right if its type and both its ends are. Accuracy is that of the words' tags."""
    wanted, found = (
        {(row, *entity) for row, tags in enumerate(rows) for entity in entities_of(tags)}
        for rows in (actual, predicted)
    )
    same = [a == b for tags in zip(actual, predicted, strict=True) for a, b in zip(*tags, strict=True)]
    right = len(wanted & found)
    return {
        "f1": share(2 * right, len(wanted) + len(found)),
        "precision": share(right, len(found)),
        "recall": share(right, len(wanted)),
        "accuracy": float(np.mean(same)),
    }


def _sample(actual: Sequence[str], predicted: Sequence[str]) -> Sample:
    wanted, found = set(entities_of(actual)), set(entities_of(predicted))
    scores = {"right_tags": sum(a == b for a, b in zip(actual, predicted, strict=True)), "words": len(actual)}
    scores |= {"right": len(wanted & found), "expected": len(wanted), "found": len(found)}
    return {"answer": predicted, "reference": actual, "scores": scores}


class TokenClassification(PredictionTask):
    name = metrics_name = pipeline_tag = "token-classification"
    model = TokenClassifier
    objectives = MappingProxyType({"sft": Tagging, "classification": Tagging})
    predictor = TagPredictor
    reader = TagReader
    routes = ("/token-classification",)
    starter = Starter(
        'Rows hold "tokens", a list of words, and "tags", a tag for each.',
        USUAL_TRAINING | {"learning_rate": 5e-5, "max_length": 512},
    )
    class_endings = ("ForTokenClassification",)
    head = ("pooler", "pooler_norm", "token_classifier")
    has_labels = True
    peft_type = "TOKEN_CLS"

    def training_config(self, config: RunConfig, description: Description) -> RunConfig:
        """Pin the task. With `auto`, the labels of the run's checkpoints would select a sequence classifier."""
        return config.replace_in("model", task=self.name)

    def fit_head(
        self, config: RunConfig, description: Description, objective: Objective, chat: Chat, datasets: Datasets
    ) -> Head:
        found = {tag for split in splits_of(datasets) for values in values_of(split) for tag in values["tags"]}
        tags = choose_labels(found, description.labels)
        if tags != description.labels:
            tags = tuple(sorted(tags, key=lambda tag: tag != OUTSIDE))
        if all(tag.removeprefix("LABEL_").isdecimal() for tag in tags):
            warn("The tags are bare numbers, so none means `O`, and entities cannot be told. Give names such as B-PER.")
        notice(f"Tags: {', '.join(tags):.400}.")
        return Head(objective, tags)

    def eval_encoder(self, config: RunConfig, description: Description) -> RowEncoder:
        return TAGGED_ROWS

    def scorer(self, description: Description, chat: Chat, batches: Batches) -> Scorer:
        rows, labels = whole_rows_of(batches), description.labels
        require_known({tag for row in rows for tag in row["tags"]}, labels)
        numbers = numbering(labels)
        actual = [[labels[numbers[tag]] for tag in row["tags"]] for row in rows]

        def score(predictor: Predictor) -> Scores:
            results = predictor.results(predictor.reader.read_all([{"tokens": row["tokens"]} for row in rows]))
            predicted = [result["tags"] for result in results]
            scores = Scores(entity_metrics(actual, predicted), list(map(_sample, actual, predicted)))
            return scores.with_prompts(" ".join(row["tokens"]) for row in rows)

        return score


TASK = TokenClassification()
