"""Images in training rows: a wrapper for any encoder of conversations, and the image tiles of a batch."""

import json
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from elm.data.chat.messages import from_json, is_blank
from elm.data.chat.template import Chat
from elm.data.encoders import Example, RowEncoder
from elm.data.media import Media
from elm.data.media.images import ImageReader, grid_positions, tiles_by_token
from elm.data.media.markers import NEXT_IMAGE, ImageMarkers
from elm.data.rows import TrackedRow, parse_turns
from elm.errors import DataError

IMAGE_FIELDS = ("images", "image")
PLACEHOLDER = "<image>"
_TEXT_FIELDS = ("messages", "conversations", "prompt", "chosen", "rejected", "instruction", "input")
_DECODING_THREADS = 8


def with_images(encoder: RowEncoder) -> RowEncoder:
    encode, fields = partial(_encode, encoder), (*encoder.fields, *IMAGE_FIELDS)
    return replace(encoder, name=f"{encoder.name}+images", encode=encode, fields=fields, media_fields=IMAGE_FIELDS)


def image_markers_of(row: Any, reader: ImageReader) -> ImageMarkers:
    """Collect the row's images, and put a marker for each into its texts, in place."""
    given = [field for field in IMAGE_FIELDS if not is_blank(row.get(field))]
    if len(given) > 1:
        raise DataError("This row has both images and image. Keep one.")
    listed = row[given[0]] if given else None
    if isinstance(listed, str) and listed.lstrip().startswith("["):
        listed = from_json(listed, given[0])
    markers = ImageMarkers(reader, listed, row.folder)
    for field, value in list(row.items()):
        if field in _TEXT_FIELDS:
            value = parse_turns(value, field)
            is_reply = field in ("chosen", "rejected") and isinstance(value, str)
            row[field] = value if is_reply else _mark_placeholders(markers.marked(value))
    return markers


def _mark_placeholders(value: object) -> object:
    if isinstance(value, str):
        return value.replace(PLACEHOLDER, NEXT_IMAGE)
    if isinstance(value, list):
        return [_mark_placeholders(item) for item in value]
    if isinstance(value, Mapping) and value.get("role", value.get("from")) not in ("assistant", "gpt"):
        return {key: _mark_placeholders(item) for key, item in value.items()}
    return value


def _has_markers(row: Mapping[str, object]) -> bool:
    texts = [value for key, value in row.items() if key in _TEXT_FIELDS]
    return NEXT_IMAGE in json.dumps(texts, ensure_ascii=False, default=str)


def _encode(encoder: RowEncoder, row: TrackedRow, chat: Chat, max_length: int) -> Iterator[Example]:
    assert chat.images is not None
    markers = image_markers_of(row, chat.images)
    if not markers.any and not _has_markers(row):
        yield from encoder.encode(row, chat, max_length)
        return
    for example in encoder.encode(row, chat.with_markers(markers), max_length):
        if markers.shown is None:
            raise DataError("Images need a conversation, or a prompt and a completion, and a chat template.")
        counts = {markers.count_within(ids) for ids, _ in example.sequences}
        if len(counts) > 1:
            raise DataError("max_length leaves chosen and rejected with different images. Raise it.")
        yield replace(example, media=tuple(markers.shown[: counts.pop()]))


def image_arrays(
    reader: ImageReader, batch: Mapping[str, np.ndarray], media: Sequence[Sequence[Sequence[Media]]]
) -> dict[str, np.ndarray]:
    """Return each token's tile, and its positions if they have several axes. `media` is indexed by row and segment."""
    distinct = list(dict.fromkeys(image for row in media for segment in row for image in segment))
    if not distinct:
        return {}
    with ThreadPoolExecutor(_DECODING_THREADS) as threads:
        tiles_of = dict(zip(distinct, threads.map(reader.tiles, distinct), strict=True))
    by_token = np.zeros(batch["input_ids"].shape, object)
    positions = batch["positions"][..., None].repeat(3, axis=-1)
    for row, segments in enumerate(media):
        for segment, images in enumerate(segments, 1):
            if tiles := [tile for image in images for tile in tiles_of[image]]:
                in_segment = batch["segment_ids"][row] == segment
                is_image = batch["input_ids"][row, in_segment] == reader.form.image_id
                by_token[row, in_segment] = tiles_by_token(is_image, tiles)
                if reader.form.grid_positions:
                    positions[row, in_segment] = grid_positions(is_image, [tile.grid for tile in tiles])
    return {"tiles": by_token} | ({"rope_positions": positions} if reader.form.grid_positions else {})
