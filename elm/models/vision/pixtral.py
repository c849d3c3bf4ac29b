"""Mistral 3: Pixtral's tower for any shape of image, whose tokens stand in the text line by line."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from elm.data.media.images import ImageFormat, Tile, cut_into_patches, make_tile
from elm.data.tokenizer import Tokenizer
from elm.layers.block import Norms
from elm.layers.encoders import ProjectorSpec, TowerSpec
from elm.layers.ffn.mlp import MlpSpec
from elm.layers.norm import NormSpec
from elm.models.common import Config, block, multi_head, within
from elm.models.vision import Vision, common
from elm.ops.rope import AxialRope

_BLOCK = {"attention_norm": "attention_norm", "attention": "attention", "mlp_norm": "ffn_norm", "mlp": "feed_forward"}
_TOWER = within("layers.{layer}", "transformer.layers.{layer}", _BLOCK)
_TOWER |= {"patch_embedding": "patch_conv", "input_norm": "ln_pre"}
_PROJECTOR = {"norm": "norm", "steps.0": "patch_merger.merging_layer", "steps.1": "linear_1", "steps.2": "linear_2"}
NAMES = within("tower", "model.vision_tower", _TOWER)
NAMES |= within("projectors.0", "model.multi_modal_projector", _PROJECTOR)


@dataclass(frozen=True, kw_only=True)
class LinesFormat(ImageFormat):
    inputs = ("pixel_values", "image_sizes")

    @property
    def processor_options(self) -> dict[str, Any]:
        return {"patch_size": self.patch_size * self.merge}

    def tiles(self, arrays: Mapping[str, Any]) -> list[Tile]:
        sized = zip(arrays["pixel_values"], arrays["image_sizes"], strict=True)
        images = (padded[:, :height, :width] for padded, (height, width) in sized)
        return [make_tile(cut_into_patches(image, self.patch_size), self.merge) for image in images]

    def placeholder_text(self, tokenizer: Tokenizer, tiles: list[Tile], arrays: Mapping[str, Any]) -> str:
        rows, columns = tiles[0].grid
        return "[IMG_BREAK]".join([tokenizer.convert_ids_to_tokens(self.image_id) * columns] * rows) + "[IMG_END]"


def vision(config: Config) -> Vision:
    keys, text, depth = config["vision_config"], config["text_config"], common.feature_depth(config)
    common.require_type(keys, "pixtral")
    size, heads, norm = keys["hidden_size"], keys["num_attention_heads"], NormSpec(1e-5)
    rope = AxialRope.over(size // heads, keys["rope_parameters"]["rope_theta"], alternating=True)
    attention = multi_head(size, heads, rope=rope, bias=False)
    mlp = MlpSpec(hidden_size=size, size=keys["intermediate_size"], activation=keys["hidden_act"])
    blocks, merge = (block(attention, mlp, Norms(norm)),) * depth, config["spatial_merge_size"]
    projector = ProjectorSpec(
        hidden_size=size,
        merge=merge,
        merging="interleaved",
        norm=NormSpec(text["rms_norm_eps"]),
        sizes=(size, text["hidden_size"], text["hidden_size"]),
        biases=(False, *[config["multimodal_projector_bias"]] * 2),
        activation=config["projector_hidden_act"],
    )
    return Vision(
        tower=TowerSpec(
            hidden_size=size, patch_values=common.patch_values(keys), patch_bias=False, blocks=blocks, input_norm=norm
        ),
        projectors=(projector,),
        form=LinesFormat(image_id=config["image_token_index"], patch_size=keys["patch_size"], merge=merge),
        names=NAMES,
        rules=common.patch_rule(keys),
        unused=common.layers_from(depth, keys, r"vision_tower\.transformer"),
    )
