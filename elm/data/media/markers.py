"""The images of one row or request. A marker stands for each in the text until the chat template has been applied."""

import re
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from elm.console import counted
from elm.data.chat.messages import Message, as_list, is_blank
from elm.data.media import Media, read_media
from elm.data.media.images import ImageLayout, ImageReader
from elm.data.notes import note
from elm.data.tokens import Span
from elm.errors import DataError

# Unicode reserves these noncharacters for a program's own use. The number is that of an image that a part brought.
MARKER = re.compile("\ufdd2([0-9]*)\ufdd3")
NEXT_IMAGE = "\ufdd2\ufdd3"
MAX_IMAGES = 256
_IMAGE_TYPES = ("image", "image_url", "input_image")
_SOURCE_KEYS = ("image", "image_url", "url", "path", "bytes", "value")


class ImageMarkers:
    def __init__(self, reader: ImageReader, listed: object, folder: Path | None) -> None:
        """`listed` holds the images that the turns refer to without containing them. `folder` is as in `read_media`."""
        self._reader, self._folder = reader, folder
        values = [] if is_blank(listed) else as_list(listed)
        self._listed = [read_media(value, f"Image {number}", folder) for number, value in enumerate(values, 1)]
        self._brought: list[Media] = []
        self._layouts: dict[Media, ImageLayout] = {}
        self.shown: list[Media] | None = None
        """The conversation's images in order, once `placed` has run."""

    @property
    def any(self) -> bool:
        return bool(self._listed or self._brought)

    @property
    def layouts(self) -> list[ImageLayout]:
        return [self._layouts[media] for media in self.shown or ()]

    def marked(self, turns: object) -> Any:
        """Replace each image part of a turn, or of a list of turns, with a marker."""
        if isinstance(turns, list | tuple):
            return [self.marked(turn) for turn in turns]
        if not isinstance(turns, Mapping):
            return turns
        turn = dict(turns)
        for key in ("content", "value"):
            if isinstance(turn.get(key), list | tuple):
                turn[key] = [self._marked_part(part) for part in turn[key]]
        return turn

    def placed(self, messages: list[Message]) -> list[Message]:
        """Match the markers to the images. Where there is none, the images open the first question, as in TRL."""
        numbers = [number for message in messages for number in MARKER.findall(message["content"])]
        questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
        if self._listed and not numbers and questions:
            note("Some rows have images and no placeholder, so the images open the first question.")
            first, numbers = messages[questions[0]], [""] * len(self._listed)
            messages = list(messages)
            messages[questions[0]] = {**first, "content": NEXT_IMAGE * len(numbers) + first["content"]}
        if (wanted := numbers.count("")) != len(self._listed):
            raise _miscounted(wanted, len(self._listed))
        if len(numbers) > MAX_IMAGES:
            raise DataError(f"This conversation has {len(numbers)} images, and the limit is {MAX_IMAGES}.")
        if any(number and int(number) >= len(self._brought) for number in numbers):
            raise DataError("The text holds U+FDD2, which is a Unicode noncharacter. Remove it.")
        if any(message["role"] == "assistant" and MARKER.search(message["content"]) for message in messages):
            raise DataError("A reply holds an image, but the model writes only text.")
        following = iter(self._listed)
        shown = [self._brought[int(number)] if number else next(following) for number in numbers]
        if self.shown not in (None, shown):
            raise DataError("chosen and rejected must show the same images.")
        self.shown = shown
        return messages

    def expanded(self, text: str, spans: Sequence[Span], most_tokens: int | None) -> tuple[str, list[Span]]:
        """Expand each placeholder in the rendered text to its image's tokens, and shift `spans` to match."""
        shown, placeholder = self.shown or [], self._reader.placeholder
        pieces = text.split(placeholder)
        if len(pieces) - 1 != len(shown):
            raise _miscounted(len(pieces) - 1, len(shown))
        for media in shown:
            if media not in self._layouts:
                self._layouts[media] = self._reader.layout(media)
            # The rest need not be decoded to know that the whole is too long.
            if most_tokens is not None and sum(layout.tokens for layout in self._layouts.values()) > most_tokens:
                raise DataError(f"The images take more than the {most_tokens} tokens that fit. Send fewer or smaller.")
        expansions = [layout.text for layout in self.layouts]
        ends = list(accumulate(len(piece) + len(placeholder) for piece in pieces[:-1]))
        growth = [0, *accumulate(len(expansion) - len(placeholder) for expansion in expansions)]

        def moved(position: int) -> int:
            return position + growth[np.searchsorted(ends, position, "right")]

        whole = "".join(piece + expansion for piece, expansion in zip(pieces, [*expansions, ""], strict=True))
        return whole, [(moved(start), moved(end)) for start, end in spans]

    def count_within(self, ids: np.ndarray) -> int:
        """Return how many images `ids` holds. It may be a prefix of the conversation, but must not cut an image."""
        totals = [0, *accumulate(layout.tokens for layout in self.layouts)]
        if (found := int(np.count_nonzero(ids == self._reader.form.image_id))) in totals:
            return totals.index(found)
        if found > totals[-1]:
            raise DataError("The text holds the model's image token where there is no image. Remove it.")
        number = int(np.searchsorted(totals, found))
        raise DataError(
            f"max_length {len(ids)} cuts through image {number}, which has {self.layouts[number - 1].tokens} tokens. "
            "Raise trainer.max_length, or make images smaller with model.processor_overrides."
        )

    def _marked_part(self, part: object) -> object:
        if not isinstance(part, Mapping) or str(part.get("type")).lower() not in _IMAGE_TYPES:
            return part
        source = next((part[key] for key in _SOURCE_KEYS if not is_blank(part.get(key))), None)
        if (detail := (source if isinstance(source, Mapping) else part).get("detail")) not in (None, "auto", "high"):
            raise DataError(f"An image has detail: {detail!r:.20}. elm reads each at the model's own resolution.")
        if source is None:
            return {"type": "text", "text": NEXT_IMAGE}
        media = read_media(source, f"Image {len(self._brought) + 1}", self._folder)
        # Both sides of a pair bring the same ones.
        number = next((index for index, other in enumerate(self._brought) if other.content == media.content), None)
        if number is None:
            number = len(self._brought)
            self._brought.append(media)
        return {"type": "text", "text": f"\ufdd2{number}\ufdd3"}


def as_parts(content: str) -> list[dict[str, str]]:
    """Split content with markers into the parts that vision chat templates read."""
    first, *texts = MARKER.split(content)[::2]
    parts = [{"type": "text", "text": first}] if first or not texts else []
    for text in texts:
        parts += [{"type": "image"}, *([{"type": "text", "text": text}] if text else [])]
    return parts


def _miscounted(placeholders: int, images: int) -> DataError:
    return DataError(f"The text has {counted(placeholders, 'image placeholder')} for {counted(images, 'image')}.")
