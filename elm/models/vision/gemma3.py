"""Gemma 3: SigLIP's tower, averaged down to a fixed count of tokens that all see each other."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from elm.data.media.images import SquareFormat
from elm.data.media.tiles import Tile
from elm.data.tokenizer import Tokenizer
from elm.errors import DataError
from elm.layers.encoders import ProjectorSpec
from elm.layers.norm import NormSpec
from elm.models.common import Config, within
from elm.models.rules import Rule, Transpose
from elm.models.vision import Vision, common
from elm.models.wrapper import Wrapper, wrapper_classes

_PROJECTOR = {
    "norm": "mm_soft_emb_norm",
    "steps.0": "mm_input_projection",
    "steps.0.weight": "mm_input_projection_weight",
}
NAMES = within("tower", "model.vision_tower", common.CLIP_NAMES)
NAMES |= within("projectors.0", "model.multi_modal_projector", _PROJECTOR)


@dataclass(frozen=True, kw_only=True)
class FramedFormat(SquareFormat):
    optional_inputs = ("num_crops",)

    start_id: int
    end_id: int

    @property
    def placeholder_id(self) -> int:
        return self.start_id

    def spell(self, tokenizer: Tokenizer, tiles: list[Tile], arrays: Mapping[str, Any]) -> str:
        if len(tiles) > 1:
            raise DataError("The image processor sets do_pan_and_scan, which elm does not compute.")
        start, end = tokenizer.convert_ids_to_tokens([self.start_id, self.end_id])
        return f"\n\n{start}{super().spell(tokenizer, tiles, arrays)}{end}\n\n"


def vision(config: Config) -> Vision:
    own = config["vision_config"]
    merge = own["image_size"] // own["patch_size"] // math.isqrt(config["mm_tokens_per_image"])
    projector = ProjectorSpec(
        hidden_size=own["hidden_size"],
        merge=merge,
        merging="mean",
        norm=NormSpec(own["layer_norm_eps"], "rms_plus_one"),
        norm_after_merge=True,
        sizes=(config["text_config"]["hidden_size"],),
        biases=(False,),
        plain=True,
    )
    ids = {
        "image_id": config["image_token_index"],
        "start_id": config["boi_token_index"],
        "end_id": config["eoi_token_index"],
    }
    return Vision(
        tower=common.square_tower(own),
        projectors=(projector,),
        form=FramedFormat(merge=merge, **ids, **common.square_sizes(own)),
        whole_images="always",
        names=NAMES,
        rules=common.patch_rule(own) | {"projectors.0.steps.0.weight": Rule((Transpose(),))},
        unused=(r"vision_tower\.head",),
    )


WRAPPER = Wrapper(
    model_type="gemma3",
    text_type="gemma3_text",
    classes=wrapper_classes("Gemma3", classifier=True),
    towers=("vision_tower", "multi_modal_projector"),
    renames={r"vision_tower\.vision_model\.": "vision_tower."},
    unread=("final_logit_softcapping",),
    vision=vision,
)
