"""Idefics3 and SmolVLM: SigLIP's tower over the crops of an image and a small copy of the whole."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from elm.data.media.images import SquareFormat, Tile
from elm.data.tokenizer import Tokenizer
from elm.errors import DataError
from elm.layers.encoders import PositionSpec, ProjectorSpec
from elm.models.common import Config, within
from elm.models.family import Wrapper, wrapper_classes
from elm.models.vision import Vision, common

_EDGE, _WHOLE = "<fake_token_around_image>", "<global-img>"
NAMES = within("tower", "model.vision_model", common.CLIP_NAMES)
NAMES["projectors.0.steps.0"] = "model.connector.modality_projection.proj"


@dataclass(frozen=True, kw_only=True)
class CropsFormat(SquareFormat):
    optional_inputs = ("pixel_attention_mask", "rows", "cols")

    @property
    def processor_options(self) -> dict[str, Any]:
        return {"return_row_col_info": True}

    def tiles(self, arrays: Mapping[str, Any]) -> list[Tile]:
        pixels = arrays["pixel_values"]
        # Rows with fewer crops are filled up with zeros.
        real = pixels.any((-3, -2, -1))
        if "pixel_attention_mask" in arrays and not arrays["pixel_attention_mask"][real].all():
            raise DataError("pixel_attention_mask hides part of a crop. Let the processor resize the images.")
        return super().tiles({"pixel_values": pixels[real]})

    def placeholder_text(self, tokenizer: Tokenizer, tiles: list[Tile], arrays: Mapping[str, Any]) -> str:
        crop = super().placeholder_text(tokenizer, tiles[:1], arrays)
        rows, columns = (range(1, int(np.ravel(arrays[name])[0]) + 1) for name in ("rows", "cols"))
        lines = ["".join(f"{_EDGE}<row_{row}_col_{column}>{crop}" for column in columns) + "\n" for row in rows]
        return "".join(lines) + "\n" * bool(lines) + f"{_EDGE}{_WHOLE}{crop}{_EDGE}"


def _buckets(side: int) -> tuple[int, ...]:
    """Return position ids. transformers bucketizes fractions in fp32, so a row may get the previous row's id."""
    fractions = np.arange(side, dtype=np.float32) * np.float32(1 / side)
    bounds = (1 / side + np.arange(side - 1) / side).astype(np.float32)
    return tuple(np.searchsorted(bounds, fractions, "right").tolist())


def vision(config: Config) -> Vision:
    keys, merge = config["vision_config"], config["scale_factor"]
    side, size = keys["image_size"] // keys["patch_size"], config["text_config"]["hidden_size"]
    return Vision(
        tower=common.square_tower(keys, positions=PositionSpec("fixed", side, _buckets(side))),
        projectors=(ProjectorSpec(hidden_size=keys["hidden_size"], merge=merge, sizes=(size,), biases=(False,)),),
        form=CropsFormat(image_id=config["image_token_id"], merge=merge, **common.square_sizes(keys)),
        names=NAMES,
        rules=common.patch_rule(keys),
    )


WRAPPERS = tuple(
    Wrapper(
        model_type=stem.lower(),
        text_type="llama",
        classes=wrapper_classes(stem),
        towers=("vision_model", "connector"),
        text_module="text_model",
        vision=vision,
    )
    for stem in ("Idefics3", "SmolVLM")
)
