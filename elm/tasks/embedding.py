"""`embedding`: one vector for each text or image, for search and comparison."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from elm.config import RunConfig
from elm.console import notice
from elm.data import Batches, RowEncoder
from elm.data.chat.messages import as_list, is_blank, read_text
from elm.data.chat.template import Chat
from elm.data.encoders import Example, encode_text, is_cut
from elm.data.rows import Row, parsed_cell, require
from elm.errors import ConfigError, DataError
from elm.evaluate import Scores
from elm.evaluate.metrics import mean_metrics, ranking_metrics
from elm.formats.hf.export import copy_pooling, unused_pooler
from elm.layers.inputs import Inputs
from elm.models.base import Model
from elm.models.description import Description
from elm.models.embedder import Embedder, Pooling, unit_length
from elm.models.image_models import DualEncoder
from elm.models.sentence_transformers import EmbeddingSettings, readable_dense
from elm.tasks.base import USUAL_TRAINING, EnginePlan, ResolveGeneration, Scorer, Starter, sequences_of
from elm.tasks.image_classification import ImageInputReader, ImagePredictor
from elm.tasks.inputs import Encoded, InputReader
from elm.tasks.packing import SHORTEST_TEXT, PackedPredictor
from elm.tasks.predictor import PredictionTask, Predictor, resolve_predictor
from elm.train.auxiliary import DeviceBatch, inputs_of
from elm.train.objectives.base import GroupObjective, Objective, Terms

MAX_NEGATIVES = 64


@dataclass(frozen=True)
class TextStyle:
    """The preprocessing that an embedder's checkpoint asks for. Its `repr` is part of the encoder's name."""

    query_prompt: str = ""
    document_prompt: str = ""
    lower_case: bool = False
    max_length: int | None = None


def pair_encoder(style: TextStyle) -> RowEncoder:
    return RowEncoder(f"pairs {style}", partial(_encode, style), ("anchor", "positive", "negative"), truncates=True)


def _encode(style: TextStyle, row: Row, chat: Chat, max_length: int) -> Iterator[Example]:
    require(row, ["anchor", "positive"], "An embedder reads anchor and positive, with an optional negative")
    pair = {field: read_text(row[field], field) for field in ("anchor", "positive")}
    if empty := [field for field, text in pair.items() if not text.strip()]:
        raise DataError(f"{empty[0]} is empty.")
    documents = [pair["positive"], *_negatives(row)]
    texts = [style.query_prompt + pair["anchor"], *(style.document_prompt + text for text in documents)]
    texts = [_in_lower_case(text, chat) if style.lower_case else text for text in texts]
    limit = min(max_length, style.max_length or max_length)
    sequences = tuple(encode_text(text, chat, limit) for text in texts)
    cut = any(len(seq.ids) == limit and is_cut(text, chat, limit) for text, seq in zip(texts, sequences, strict=True))
    yield Example(sequences, cut=cut)


def _in_lower_case(text: str, chat: Chat) -> str:
    """Lower-case all but special tokens, as `add_lower_casing` does, without changing the run's tokenizer."""
    special = "|".join(map(re.escape, chat.tokenizer.all_special_tokens)) or "(?!)"
    parts = re.split(f"({special})", text)
    return "".join(part if index % 2 else part.lower() for index, part in enumerate(parts))


def _negatives(row: Row) -> list[str]:
    given = row.get("negative")
    parsed = parsed_cell(given)
    # A text may look like a list of numbers, or like an object.
    is_list = isinstance(parsed, list) and all(isinstance(item, str) for item in parsed)
    negatives = [read_text(text, "negative") for text in as_list(parsed if is_list else given) if not is_blank(text)]
    if len(negatives) > MAX_NEGATIVES:
        raise DataError(f"This row has {len(negatives)} negatives, but elm takes {MAX_NEGATIVES}.")
    return negatives


_MEAN, _PLAIN = Pooling(("mean",), normalized=False), TextStyle()


@dataclass(frozen=True)
class Contrastive(GroupObjective):
    """Each anchor's softmax over all the positives and negatives of its batch, by cosine similarity.

    This is sentence-transformers' MultipleNegativesRankingLoss. A microbatch is always a whole `total_batch_size`.
    """

    temperature: float
    pooling: Pooling = _MEAN
    style: TextStyle = _PLAIN

    rows_per_example = 3
    metrics = ("accuracy",)

    @property
    def encoder(self) -> RowEncoder:
        return pair_encoder(self.style)

    def __call__(self, model: Embedder, batch: DeviceBatch, remat: bool) -> Terms:
        present, inputs = batch["present"], inputs_of(batch)
        output = model.forward(inputs, remat=remat)
        vectors = unit_length(self.pooling(model, output.hidden, inputs)).reshape(*present.shape, -1)
        # Positives come first, so anchor `i` matches candidate `i`. The product gathers them from all devices.
        candidates = vectors[:, 1:].swapaxes(0, 1).reshape(-1, vectors.shape[-1])
        scores = jnp.einsum("ad,cd->ac", vectors[:, 0], candidates, precision="highest") / self.temperature
        scores = jnp.where(present[:, 1:].T.reshape(-1), scores, -1e9)
        likelihood = jnp.where(present[:, 0], jnp.diagonal(jax.nn.log_softmax(scores)), 0).sum()
        right = present[:, 0] & (scores.argmax(1) == jnp.arange(len(scores)))
        return Terms(-likelihood, {"accuracy": right.sum()}, output.balance_loss)


class EmbeddingPredictor(Predictor):
    def embed(self, inputs: Any, prompt_name: str | None = None) -> np.ndarray:
        """Return one fp32 row for each input. `prompt_name` picks one of the checkpoint's prompts.

        An input is a text, token ids or a list of turns. CLIP and SigLIP also take a Pillow image or `{"image": ...}`.

        Example:
            first, second = engine.embed(["A cat sleeps.", "A kitten naps."])
        """
        return self.run(self.reader.read_all(inputs, prompt_name, Path()))

    def results(self, inputs: Sequence[Any]) -> list[dict[str, Any]]:
        return [{"embedding": vector.tolist()} for vector in self.run(inputs)]

    def relevance(self, outputs: np.ndarray) -> np.ndarray:
        vectors = _unit_length(outputs)
        return vectors[1:] @ vectors[0]

    def _candidates(self, query: str, documents: Sequence[str], cut_at: int | None) -> list[Encoded]:
        settings = self.reader.settings
        texts = settings.query_prompt + query, *(settings.document_prompt + document for document in documents)
        return [self.reader.read_texts([text], cut_at) for text in texts]


class ImageEmbeddingPredictor(ImagePredictor, EmbeddingPredictor):
    """Embeds images and texts in one space, as CLIP and SigLIP do."""


class TextEmbeddingPredictor(PackedPredictor, EmbeddingPredictor):
    def __init__(self, pooling: Pooling, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._pooling = pooling

    def _forward(self, batch: Inputs) -> np.ndarray:
        return self._call(_pooled, batch, self._pooling)


def _pooled(model: Embedder, inputs: Inputs, pooling: Pooling) -> Array:
    rows, length = inputs.ids.shape
    vectors = pooling(model, model.forward(inputs).hidden, inputs, length // SHORTEST_TEXT)
    return vectors.reshape(rows, length // SHORTEST_TEXT, -1)


def _unit_length(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)


class FeatureExtraction(PredictionTask):
    name = metrics_name = "embedding"
    model = Embedder
    objectives = MappingProxyType({"contrastive": Contrastive})
    objective_advice = (
        "Choose contrastive; or classification or reward, with model.task auto; "
        "or set model.task to token-classification or question-answering"
    )
    routes = ("/v1/embeddings", "/v1/rerank")
    starter = Starter(
        'Rows hold "anchor", "positive" and an optional "negative". `elm serve` needs no data.',
        {"trainer_type": "contrastive", **USUAL_TRAINING, "total_batch_size": 32},
        {"inference": {"max_num_seqs": 32}},
    )
    class_endings = ("ForMaskedLM", "ForPreTraining", "Model")
    is_headless = True
    peft_type = "FEATURE_EXTRACTION"
    pipeline_tag = "feature-extraction"

    def complete(self, description: Description) -> Description:
        return replace(description, dense=readable_dense(description.checkpoint))

    def model_class(self, description: Description) -> type[Model]:
        return DualEncoder if description.vision and description.vision.readout else Embedder

    def check_export(self, description: Description) -> None:
        if description.vision is None:
            Pooling.read(description)  # It refuses modules whose weights the export would lose.

    def write_files(self, description: Description, folder: Path) -> None:
        if description.vision is None:
            copy_pooling(description, folder)

    def extra_tensors(self, model: Model) -> Iterable[tuple[str, np.ndarray]]:
        return unused_pooler(model)

    def objective(self, config: RunConfig, description: Description) -> Objective:
        """Use the checkpoint's pooling and prompts, so that training sees the embeddings that serving gives."""
        objective = super().objective(config, description)
        assert isinstance(objective, Contrastive)
        if description.vision is not None:
            raise ConfigError("is contrastive, which trains embedders of text alone.", "trainer.trainer_type")
        style = _style_of(description)
        if style.query_prompt or style.document_prompt:
            prompts = f"{style.query_prompt!r:.100}, and the other texts by {style.document_prompt!r:.100}"
            notice(f"As the checkpoint asks, anchors are preceded by {prompts}.")
        return replace(objective, pooling=Pooling.read(description), style=style)

    def resolve_engine(self, config: RunConfig, model: Model, generation: ResolveGeneration) -> EnginePlan:
        description, settings = model.description, EmbeddingSettings.read(model.description.checkpoint)
        if description.vision:
            reader = partial(ImageInputReader, settings=settings)
            return resolve_predictor(config, description, ImageEmbeddingPredictor, reader)
        predictor = partial(TextEmbeddingPredictor, Pooling.read(description))
        return resolve_predictor(config, description, predictor, partial(InputReader, settings=settings))

    def eval_encoder(self, config: RunConfig, description: Description) -> RowEncoder:
        return pair_encoder(_style_of(description))

    def scorer(self, description: Description, chat: Chat, batches: Batches) -> Scorer:
        """Each distinct anchor searches all the positives and negatives."""
        documents: dict[tuple[int, ...], int] = {}
        relevant, decode = defaultdict(list), partial(chat.tokenizer.decode, skip_special_tokens=True)
        for anchor, *others in sequences_of(batches):
            indices = [documents.setdefault(tuple(ids), len(documents)) for ids in others]
            relevant[tuple(anchor)].append(indices[0])

        def score(predictor: Predictor) -> Scores:
            vectors = _unit_length(predictor.run([Encoded(list(ids)) for ids in (*documents, *relevant)]))
            corpus, samples = vectors[: len(documents)], []
            texts = [decode(list(ids)) for ids in documents]
            for query, (anchor, indices) in zip(vectors[len(documents) :], relevant.items(), strict=True):
                gains, similarities = np.zeros(len(corpus)), corpus @ query
                gains[indices] = 1
                sample = {"prompt": decode(list(anchor)), "answer": texts[similarities.argmax()]}
                samples.append(
                    sample | {"reference": texts[indices[0]], "scores": ranking_metrics(gains, similarities)}
                )
            metrics = mean_metrics([sample["scores"] for sample in samples])
            return Scores(metrics, samples).adding(queries=len(relevant), documents=len(documents))

        return score


def _style_of(description: Description) -> TextStyle:
    settings = EmbeddingSettings.read(description.checkpoint)
    return TextStyle(settings.query_prompt, settings.document_prompt, settings.lower_case, settings.max_length)


TASK = FeatureExtraction()
