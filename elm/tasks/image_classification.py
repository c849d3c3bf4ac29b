"""`image-classification`: labels for an image. Its reader and predictor also serve embedders of images."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from elm.config import ModelConfig, RunConfig
from elm.config.conventions import Conventions
from elm.data import Batches, Datasets, RowEncoder
from elm.data.chat.messages import as_list
from elm.data.chat.template import Chat
from elm.data.encoders import Example
from elm.data.labels import read_target, review_labels
from elm.data.media import Media, read_media
from elm.data.media.image_rows import IMAGE_FIELDS
from elm.data.media.images import ImageReader, decode_image
from elm.data.rows import Row, listing
from elm.data.tokens import Tokens
from elm.errors import ConfigError, DataError, RequestError
from elm.evaluate import Scores
from elm.infer.requests.images import on_image_thread
from elm.models.base import padded_batch
from elm.models.description import Description
from elm.models.image_models import DualEncoder, ImageClassifier, image_results, text_vectors
from elm.models.sentence_transformers import EmbeddingSettings
from elm.tasks.base import Head, Scorer, Starter, values_of
from elm.tasks.classification import (
    Classification,
    ClassPredictor,
    as_classification,
    choose_head,
    label_metric_names,
    label_of,
    label_scorer,
)
from elm.tasks.inputs import Encoded, InputReader, raise_if_cancelled
from elm.tasks.predictor import PredictionTask, Predictor
from elm.train.objectives.base import Objective


class NoText(Chat):
    """The `Chat` of a model that has no tokenizer."""

    @property
    def has_template(self) -> bool:
        return False

    @cached_property
    def fingerprint(self) -> str:
        assert self.images is not None
        return hashlib.sha256(json.dumps(self.images.settings, sort_keys=True).encode()).hexdigest()


def image_of(row: Row) -> Media:
    found = [image for field in IMAGE_FIELDS for image in as_list(row.get(field, []))]
    if len(found) != 1:
        raise DataError(f"This row has {listing(row)}, with {len(found)} images. It needs one, in `image`.")
    return read_media(found[0], "The image", getattr(row, "folder", None))


def _encode(row: Row, chat: Chat, _: int) -> Iterator[Example]:
    """Each patch counts as one token of the batch."""
    assert chat.images is not None
    label = label_of(row, "An image classifier reads image, with a label")
    media = image_of(row)
    ids = np.full(chat.images.layout(media).tokens, chat.images.form.image_id, np.int32)
    yield Example((Tokens(ids, np.ones(len(ids), bool)),), {"label": read_target(label)}, media=(media,))


_FIELDS = (*IMAGE_FIELDS, "label", "labels")
LABELLED_IMAGES = RowEncoder(
    "labelled images", _encode, _FIELDS, review=review_labels, media_fields=IMAGE_FIELDS, truncates=True
)


class ImageInput(NamedTuple):
    media: Media
    ids: range
    """One entry for each patch, as patches count as tokens."""


class ImageInputReader(InputReader):
    """Reads `{"image": ...}` as an image. If the model reads no text, every other input is an image too."""

    media_fields = IMAGE_FIELDS

    def __init__(
        self, chat: Chat, description: Description, max_length: int, settings: EmbeddingSettings | None = None
    ) -> None:
        assert description.vision is not None
        self._patches, self._readout = range(description.vision.tower.fixed_patches or 0), description.vision.readout
        if self._readout is None:
            self.chat, self.max_length = chat, max_length
        else:
            super().__init__(chat, description, max_length, settings)

    def read_all(self, inputs: Any, prompt_name: str | None = None, folder: Path | None = None) -> list[Any]:
        is_list = isinstance(inputs, list | tuple) and inputs and not isinstance(inputs[0], int)
        return [self.read(given, prompt_name, folder) for given in (inputs if is_list else [inputs])]

    def read_flags(self, prompt: str | None, context: str | None, images: list[str]) -> Any:
        if self._readout is not None and not images:
            return self.read(prompt)
        if len(images) != 1 or prompt is not None:
            raise DataError("This model takes one --image, with no --prompt beside it. --input takes a file of many.")
        return self.read({"image": images[0]}, folder=Path())

    def read_row(self, row: Row) -> Any:
        if self._readout is not None and not row.keys() & IMAGE_FIELDS:
            return super().read_row(row)
        if self._readout is not None and "text" in row:
            raise DataError("This row has an image and a text, but each has an embedding of its own. Give each a row.")
        return self.read({"image": image_of(row)})

    def read(self, given: Any, prompt_name: str | None = None, folder: Path | None = None) -> Any:
        is_named = isinstance(given, Mapping) and given.keys() == {"image"}
        if is_named or self._readout is None or hasattr(given, "getexif"):
            if prompt_name is not None:
                raise RequestError("prompt_name applies only to texts.", "prompt_name")
            raise_if_cancelled()
            media = read_media(given["image"] if is_named else given, "The image", folder)
            on_image_thread(lambda: decode_image(media).close())
            return ImageInput(media, self._patches)
        ids = super().read(given, prompt_name).ids
        if self._readout.end_id is None:
            # Such a model was trained on texts that are padded to its full length, and reads the last position.
            ids = ids + [self.chat.tokenizer.pad_token_id] * (self._spec.max_positions - len(ids))
        return Encoded(ids)


class ImagePredictor(Predictor):
    model: ImageClassifier | DualEncoder
    reader: ImageInputReader

    def warm_up(self) -> None:
        self._of_tiles([])

    def _by_index(self, inputs: Sequence[Any]) -> dict[int, np.ndarray]:
        images = self.reader.chat.images
        outputs: dict[int, np.ndarray] = {}
        assert images is not None
        with_image = [index for index, given in enumerate(inputs) if isinstance(given, ImageInput)]
        for indices in self._batches(with_image, inputs):
            tiles = [on_image_thread(partial(images.tiles, inputs[index].media)) for index in indices]
            outputs |= zip(indices, self._of_tiles(tiles), strict=False)
        for indices in self._batches([index for index in range(len(inputs)) if index not in outputs], inputs):
            batch = padded_batch([inputs[index].ids for index in indices])
            outputs |= zip(indices, self._call(text_vectors, batch), strict=False)
        return outputs

    def _batches(self, indices: list[int], inputs: Sequence[Any]) -> list[list[int]]:
        longest = max((len(inputs[index].ids) for index in indices), default=1)
        size = 1 << max(min(self._tokens // longest, self._rows).bit_length() - 1, 0)
        return [indices[start : start + size] for start in range(0, len(indices), size)]

    def _of_tiles(self, rows: list[Any]) -> np.ndarray:
        rows = rows + [[]] * ((1 << max(len(rows) - 1, 0).bit_length()) - len(rows))
        return self._call(image_results, self.model.vision.pack(rows))


class ImageClassPredictor(ImagePredictor, ClassPredictor):
    """Classifies images."""


class ImageClassification(PredictionTask):
    name = metrics_name = pipeline_tag = "image-classification"
    model = ImageClassifier
    objectives = MappingProxyType({"classification": partial(Classification, LABELLED_IMAGES)})
    predictor = ImageClassPredictor
    reader = ImageInputReader
    routes = ("/classify",)
    starter = Starter(
        'Name a folder with a folder of images for each class, or rows of "image" and "label".',
        {"trainer_type": "classification", "learning_rate": 5e-5, "total_batch_size": 16},
        {"data": {"train": "images", "eval": 0.05}},
    )
    head = ("classifier",)
    has_labels = True
    reads_text = False

    def load_chat(self, config: ModelConfig, description: Description, conventions: Conventions | None = None) -> Chat:
        assert description.vision is not None
        for key in ("tokenizer", "chat_template", "chat_template_kwargs"):
            if getattr(config, key):
                raise ConfigError("does nothing for a model that reads no text. Remove it.", f"model.{key}")
        reader = ImageReader(description.vision.form, None, description.checkpoint, config.processor_overrides)
        return NoText(None, images=reader, max_positions=description.spec.max_positions)

    def training_config(self, config: RunConfig, description: Description) -> RunConfig:
        """Set `max_length` to the number of patches, which count as tokens."""
        return as_classification(config.replace_in("trainer", max_length=description.spec.max_positions))

    def objective(self, config: RunConfig, description: Description) -> Objective:
        self.require_objective(config)
        return Classification(LABELLED_IMAGES, len(description.labels) == 1)

    def fit_head(
        self, config: RunConfig, description: Description, objective: Objective, chat: Chat, datasets: Datasets
    ) -> Head:
        assert isinstance(objective, Classification)
        return choose_head(config, description, objective, datasets)

    def scorer(self, description: Description, chat: Chat, batches: Batches) -> Scorer:
        score_logits = label_scorer(description, [values["label"] for values in values_of(batches)])

        def score(predictor: Predictor) -> Scores:
            shown = ([image for (image,) in batches.media(step)] for step in range(batches.steps_per_epoch))
            logits = np.concatenate([predictor.run(predictor.reader.read_all(images)) for images in shown])
            names = (image.name for step in range(batches.steps_per_epoch) for (image,) in batches.media(step))
            return score_logits(logits).with_prompts(names)

        return score

    def metric_names(self, description: Description, batches: Batches) -> list[str]:
        return label_metric_names(description, batches)


TASK = ImageClassification()
