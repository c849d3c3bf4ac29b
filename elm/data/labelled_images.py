"""An image classifier's rows: `image` with `label`."""

import hashlib
import json
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from elm.data.chat.parts import as_list
from elm.data.chat.template import Chat
from elm.data.encoders import Example, RowEncoder
from elm.data.labels import read_target, review_labels
from elm.data.media import Media, read_media
from elm.data.media.image_rows import IMAGE_FIELDS
from elm.data.rows import listing, require
from elm.data.tokens import Tokens
from elm.errors import DataError


class NoText(Chat):
    """For a model with no tokenizer."""

    @property
    def has_template(self) -> bool:
        return False

    @cached_property
    def fingerprint(self) -> str:
        assert self.images is not None
        return hashlib.sha256(json.dumps(self.images.settings, sort_keys=True).encode()).hexdigest()


def image_of(row: Any) -> Media:
    found = [image for field in IMAGE_FIELDS for image in as_list(row.get(field, []))]
    if len(found) != 1:
        raise DataError(f"This row has {listing(row)}, with {len(found)} images. It needs one, in `image`.")
    return read_media(found[0], "The image", row.folder)


def _encode(row: Any, chat: Chat, _: int) -> Iterator[Example]:
    """Each patch stands in the batch as a token."""
    assert chat.images is not None
    field = "labels" if "labels" in row and "label" not in row else "label"
    require(row, [field], "An image classifier reads image, with a label")
    media = image_of(row)
    ids = np.full(chat.images.layout(media).tokens, chat.images.form.image_id, np.int32)
    yield Example((Tokens(ids, np.ones(len(ids), bool)),), {"label": read_target(row[field])}, media=(media,))


LABELLED_IMAGES = RowEncoder(
    "labelled images",
    _encode,
    (*IMAGE_FIELDS, "label", "labels"),
    review=review_labels,
    media_fields=IMAGE_FIELDS,
    truncates=True,
)
