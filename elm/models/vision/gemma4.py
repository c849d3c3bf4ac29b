"""Gemma 4: a tower for any shape of image, with positions both learned and rotary."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from elm.data.media.images import ImageFormat
from elm.data.media.tiles import Tile, make_tile
from elm.data.tokenizer import Tokenizer
from elm.layers.block import Norms
from elm.layers.encoders import PositionSpec, ProjectorSpec, TowerSpec
from elm.layers.ffn.mlp import MlpSpec
from elm.layers.norm import NormSpec
from elm.models.common import Config, block, multi_head, within
from elm.models.vision import Vision, common
from elm.models.wrapper import Wrapper, wrapper_classes
from elm.ops.rope import AxialRope

_LINEARS = {f"attention.{name}_proj": f"self_attn.{name}_proj" for name in "qkvo"}
_LINEARS |= {f"mlp.{name}_proj": f"mlp.{name}_proj" for name in ("gate", "up", "down")}
_BLOCK = {name: f"{path}.linear" for name, path in _LINEARS.items()}
_BLOCK |= {f"{name}.bounds": path for name, path in _LINEARS.items()}
_BLOCK |= {"attention": "self_attn", "attention_norm": "input_layernorm", "mlp_norm": "pre_feedforward_layernorm"}
_BLOCK |= {"attention_output_norm": "post_attention_layernorm", "mlp_output_norm": "post_feedforward_layernorm"}
NAMES = within("tower.layers.{layer}", "model.vision_tower.encoder.layers.{layer}", _BLOCK) | {
    "tower.patch_embedding": "model.vision_tower.patch_embedder.input_proj",
    "tower.positions": "model.vision_tower.patch_embedder.position_embedding_table",
    "projectors.0.shift": "model.vision_tower.std_bias",
    "projectors.0.gain": "model.vision_tower.std_scale",
    "projectors.0.steps.0": "model.embed_vision.embedding_projection",
}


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

    def spell(self, tokenizer: Tokenizer, tiles: list[Tile], arrays: Mapping[str, Any]) -> str:
        start, end = tokenizer.convert_ids_to_tokens([self.start_id, self.end_id])
        return start + super().spell(tokenizer, tiles, arrays) + end


def _tower(own: Config) -> TowerSpec:
    size, norm = own["hidden_size"], NormSpec(own["rms_norm_eps"])
    rope = AxialRope.over(own["head_dim"], own["rope_parameters"]["rope_theta"], axes=(1, 0))
    settings = {"kv_heads": own["num_key_value_heads"], "head_size": own["head_dim"], "scale": 1, "rope": rope}
    settings |= {"qk_norm": norm, "value_norm_eps": norm.eps}
    attention = multi_head(size, own["num_attention_heads"], bias=False, rope_by_axis=True, **settings)
    mlp = MlpSpec(hidden_size=size, size=own["intermediate_size"], activation=own["hidden_activation"])
    layer = block(attention, mlp, Norms(norm, norm), bounded=own["use_clipped_linears"])
    blocks, positions = (layer,) * own["num_hidden_layers"], PositionSpec("by_axis", own["position_embedding_size"])
    values = common.patch_values(own)
    return TowerSpec(hidden_size=size, patch_values=values, patch_bias=False, blocks=blocks, positions=positions)


def vision(config: Config) -> Vision:
    own, text, merge = config["vision_config"], config["text_config"], config["vision_config"]["pooling_kernel_size"]
    projector = ProjectorSpec(
        hidden_size=own["hidden_size"],
        merge=merge,
        merging="mean",
        scale=own["hidden_size"] ** 0.5,
        standardized=own["standardize"],
        norm=NormSpec(own["rms_norm_eps"], "rms_no_weight"),
        norm_after_merge=True,
        sizes=(text["hidden_size"],),
        biases=(False,),
    )
    ids = {"image_id": config["image_token_id"], "start_id": config["boi_token_id"], "end_id": config["eoi_token_id"]}
    return Vision(
        tower=_tower(own),
        projectors=(projector,),
        form=PlacedFormat(patch_size=own["patch_size"], merge=merge, **ids),
        whole_images="in_windows" if text["use_bidirectional_attention"] == "vision" else "never",
        filler_id=text["pad_token_id"] or 0,
        names=NAMES,
        unused=("audio_tower", "embed_audio"),
    )


WRAPPER = Wrapper(
    model_type="gemma4",
    text_type="gemma4_text",
    classes=wrapper_classes("Gemma4"),
    towers=("vision_tower", "audio_tower", "embed_vision", "embed_audio"),
    vision=vision,
)
