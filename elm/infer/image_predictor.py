"""The engine of the models that give a class or a vector for an image."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from elm.data import Chat
from elm.data.media import Media, read_media
from elm.data.media.images import decode_image
from elm.errors import RequestError
from elm.infer.cancellation import raise_if_cancelled
from elm.infer.inputs import Encoded, InputReader
from elm.infer.predictor import ClassPrediction, Predictor
from elm.infer.requests.images import on_image_thread
from elm.models.base import padded_batch
from elm.models.description import Description
from elm.models.image_models import image_results, text_vectors


class ImageInput(NamedTuple):
    media: Media
    ids: range
    """Its patches, which count as tokens."""


class ImageInputReader(InputReader):
    """`{"image": ...}` is an image. So is anything else, where the model reads no text."""

    def __init__(self, chat: Chat, description: Description, max_length: int) -> None:
        assert description.vision is not None
        self._patches, self._readout = range(description.vision.tower.fixed_patches or 0), description.vision.readout
        if self._readout is None:
            self.chat, self.max_length, self.task = chat, max_length, description.task
        else:
            super().__init__(chat, description, max_length)

    def read_all(self, inputs: Any, prompt_name: str | None = None, folder: Path | None = None) -> list[Any]:
        """Without a `folder`, no path is opened."""
        is_list = isinstance(inputs, list | tuple) and inputs and not isinstance(inputs[0], int)
        return [self.read(each, prompt_name, folder) for each in (inputs if is_list else [inputs])]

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
            # Such a model was trained on texts that are padded to its full length, and reads the last place.
            ids = ids + [self.chat.tokenizer.pad_token_id] * (self._spec.max_positions - len(ids))
        return Encoded(ids)


class ImagePredictor(Predictor):
    reader: ImageInputReader

    def classify(self, inputs: Any) -> list[ClassPrediction]:
        """One result for each image: a path, a `data:` URL, a file's bytes or a Pillow image."""
        self._require("image-classification")
        return [self.classification(logits) for logits in self.run(self.reader.read_all(inputs, folder=Path()))]

    def embed(self, inputs: Any, prompt_name: str | None = None) -> np.ndarray:
        """One row for each text, Pillow image or `{"image": ...}`."""
        self._require("embedding")
        return self.run(self.reader.read_all(inputs, prompt_name, Path()))

    def warm_up(self) -> None:
        self._of_tiles([])

    def _by_place(self, inputs: Sequence[Any]) -> dict[int, np.ndarray]:
        images = self.reader.chat.images
        outputs: dict[int, np.ndarray] = {}
        assert images is not None
        shown = [at for at, each in enumerate(inputs) if isinstance(each, ImageInput)]
        for places in self._batches(shown, inputs):
            tiles = [on_image_thread(partial(images.tiles, inputs[at].media)) for at in places]
            outputs |= zip(places, self._of_tiles(tiles), strict=False)
        for places in self._batches([at for at in range(len(inputs)) if at not in outputs], inputs):
            batch = padded_batch([inputs[at].ids for at in places])
            outputs |= zip(places, self._call(text_vectors, batch), strict=False)
        return outputs

    def _batches(self, places: list[int], inputs: Sequence[Any]) -> list[list[int]]:
        longest = max((len(inputs[at].ids) for at in places), default=1)
        size = 1 << max(min(self._tokens // longest, self._rows).bit_length() - 1, 0)
        return [places[start : start + size] for start in range(0, len(places), size)]

    def _of_tiles(self, rows: list[Any]) -> np.ndarray:
        rows = rows + [[]] * ((1 << max(len(rows) - 1, 0).bit_length()) - len(rows))
        return self._call(image_results, self.model.vision.pack(rows))
