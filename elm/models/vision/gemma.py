"""The towers of Gemma 3, which pools SigLIP's output, and of Gemma 4, which takes images of any shape."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from elm.data.media.images import ImageFormat, SquareFormat, Tile, make_tile
from elm.data.tokenizer import Tokenizer
from elm.errors import DataError
from elm.layers.block import Norms
from elm.layers.encoders import PositionSpec, ProjectorSpec, TowerSpec
from elm.layers.ffn.mlp import MlpSpec
from elm.layers.norm import NormSpec
from elm.models.common import Config, block, multi_head, within
from elm.models.family import Wrapper, wrapper_classes
from elm.models.rules import Rule, Transpose
from elm.models.vision import Vision, common
from elm.ops.rope import AxialRope

_PROJECTOR = {
    "norm": "mm_soft_emb_norm",
    "steps.0": "mm_input_projection",
    "steps.0.weight": "mm_input_projection_weight",
}
_GEMMA3_NAMES = within("tower", "model.vision_tower", common.CLIP_NAMES)
_GEMMA3_NAMES |= within("projectors.0", "model.multi_modal_projector", _PROJECTOR)
_LINEARS = {f"attention.{name}_proj": f"self_attn.{name}_proj" for name in "qkvo"}
_LINEARS |= {f"mlp.{name}_proj": f"mlp.{name}_proj" for name in ("gate", "up", "down")}
_BLOCK = {name: f"{path}.linear" for name, path in _LINEARS.items()}
_BLOCK |= {f"{name}.bounds": path for name, path in _LINEARS.items()}
_BLOCK |= {"attention": "self_attn", "attention_norm": "input_layernorm", "mlp_norm": "pre_feedforward_layernorm"}
_BLOCK |= {"attention_output_norm": "post_attention_layernorm", "mlp_output_norm": "post_feedforward_layernorm"}
_GEMMA4_NAMES = within("tower.layers.{layer}", "model.vision_tower.encoder.layers.{layer}", _BLOCK) | {
    "tower.patch_embedding": "model.vision_tower.patch_embedder.input_proj",
    "tower.positions": "model.vision_tower.patch_embedder.position_embedding_table",
    "projectors.0.shift": "model.vision_tower.std_bias",
    "projectors.0.gain": "model.vision_tower.std_scale",
    "projectors.0.steps.0": "model.embed_vision.embedding_projection",
}


@dataclass(frozen=True, kw_only=True)
class FramedFormat(SquareFormat):
    optional_inputs = ("num_crops",)

    start_id: int
    end_id: int

    @property
    def placeholder_id(self) -> int:
        return self.start_id

    def placeholder_text(self, tokenizer: Tokenizer, tiles: list[Tile], arrays: Mapping[str, Any]) -> str:
        if len(tiles) > 1:
            raise DataError("The image processor sets do_pan_and_scan, which elm does not compute.")
        start, end = tokenizer.convert_ids_to_tokens([self.start_id, self.end_id])
        return f"\n\n{start}{super().placeholder_text(tokenizer, tiles, arrays)}{end}\n\n"


def _gemma3(config: Config) -> Vision:
    keys = config["vision_config"]
    merge = keys["image_size"] // keys["patch_size"] // math.isqrt(config["mm_tokens_per_image"])
    projector = ProjectorSpec(
        hidden_size=keys["hidden_size"],
        merge=merge,
        merging="mean",
        norm=NormSpec(keys["layer_norm_eps"], "rms_plus_one"),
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
        tower=common.square_tower(keys),
        projectors=(projector,),
        form=FramedFormat(merge=merge, **ids, **common.square_sizes(keys)),
        whole_images="always",
        names=_GEMMA3_NAMES,
        rules=common.patch_rule(keys) | {"projectors.0.steps.0.weight": Rule((Transpose(),))},
        unused=(r"vision_tower\.head",),
    )


GEMMA3 = Wrapper(
    model_type="gemma3",
    text_type="gemma3_text",
    classes=wrapper_classes("Gemma3", classifier=True),
    towers=("vision_tower", "multi_modal_projector"),
    renames={r"vision_tower\.vision_model\.": "vision_tower."},
    unread=("final_logit_softcapping",),
    vision=_gemma3,
)


@dataclass(frozen=True, kw_only=True)
class PlacedFormat(ImageFormat):
    inputs = ("pixel_values", "image_position_ids")
    optional_inputs = ("num_soft_tokens_per_image",)

    start_id: int
    end_id: int

    def tiles(self, arrays: Mapping[str, Any]) -> list[Tile]:
        tiles = []
        for pixels, places in zip(arrays["pixel_values"], arrays["image_position_ids"], strict=True):
            real = (places >= 0).all(1)
            columns, rows = places[real].T
            patches = np.zeros((rows.max() + 1, columns.max() + 1, pixels.shape[1]), np.float32)
            patches[rows, columns] = 2 * (pixels[real] - 0.5)
            tiles.append(make_tile(patches, self.merge))
        return tiles

    def placeholder_text(self, tokenizer: Tokenizer, tiles: list[Tile], arrays: Mapping[str, Any]) -> str:
        start, end = tokenizer.convert_ids_to_tokens([self.start_id, self.end_id])
        return start + super().placeholder_text(tokenizer, tiles, arrays) + end


def _gemma4_tower(keys: Config) -> TowerSpec:
    size, norm = keys["hidden_size"], NormSpec(keys["rms_norm_eps"])
    rope = AxialRope.over(keys["head_dim"], keys["rope_parameters"]["rope_theta"], axes=(1, 0))
    settings = {"kv_heads": keys["num_key_value_heads"], "head_size": keys["head_dim"], "scale": 1, "rope": rope}
    settings |= {"qk_norm": norm, "value_norm_eps": norm.eps}
    attention = multi_head(size, keys["num_attention_heads"], bias=False, rope_by_axis=True, **settings)
    mlp = MlpSpec(hidden_size=size, size=keys["intermediate_size"], activation=keys["hidden_activation"])
    layer = block(attention, mlp, Norms(norm, norm), bounded=keys["use_clipped_linears"])
    blocks, positions = ((layer,) * keys["num_hidden_layers"], PositionSpec("by_axis", keys["position_embedding_size"]))
    values = common.patch_values(keys)
    return TowerSpec(hidden_size=size, patch_values=values, patch_bias=False, blocks=blocks, positions=positions)


def _gemma4(config: Config) -> Vision:
    keys, text, merge = (config["vision_config"], config["text_config"], config["vision_config"]["pooling_kernel_size"])
    projector = ProjectorSpec(
        hidden_size=keys["hidden_size"],
        merge=merge,
        merging="mean",
        scale=keys["hidden_size"] ** 0.5,
        standardized=keys["standardize"],
        norm=NormSpec(keys["rms_norm_eps"], "rms_no_weight"),
        norm_after_merge=True,
        sizes=(text["hidden_size"],),
        biases=(False,),
    )
    ids = {"image_id": config["image_token_id"], "start_id": config["boi_token_id"], "end_id": config["eoi_token_id"]}
    return Vision(
        tower=_gemma4_tower(keys),
        projectors=(projector,),
        form=PlacedFormat(patch_size=keys["patch_size"], merge=merge, **ids),
        whole_images="in_windows" if text["use_bidirectional_attention"] == "vision" else "never",
        filler_id=text["pad_token_id"] or 0,
        names=_GEMMA4_NAMES,
        unused=("audio_tower", "embed_audio"),
    )


GEMMA4 = Wrapper(
    model_type="gemma4",
    text_type="gemma4_text",
    classes=wrapper_classes("Gemma4"),
    towers=("vision_tower", "audio_tower", "embed_vision", "embed_audio"),
    vision=_gemma4,
)
