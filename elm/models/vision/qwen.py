"""The towers of Qwen2-VL, Qwen2.5-VL, and Qwen3-VL and its successors. They take any shape of image."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from elm.data.media.images import ImageFormat, Tile, make_tile
from elm.errors import DataError
from elm.layers.block import Norms
from elm.layers.encoders import PositionSpec, ProjectorSpec, TowerSpec
from elm.layers.ffn.mlp import MlpSpec
from elm.layers.norm import NormSpec
from elm.models.common import Config, block, multi_head, within
from elm.models.vision import Vision, common
from elm.ops.rope import AxialRope

_BLOCK = {"attention_norm": "norm1", "attention.qkv_proj": "attn.qkv", "attention.o_proj": "attn.proj"}
_BLOCK |= {"mlp_norm": "norm2", "mlp": "mlp"}
_MERGER = {"norm": "ln_q", "steps.0": "mlp.0", "steps.1": "mlp.2"}
_LATER_MERGER = {"norm": "norm", "steps.0": "linear_fc1", "steps.1": "linear_fc2"}


@dataclass(frozen=True, kw_only=True)
class GridFormat(ImageFormat):
    inputs = ("pixel_values", "image_grid_thw")
    grid_positions = True

    window: int | None = None

    def tiles(self, arrays: Mapping[str, Any]) -> list[Tile]:
        pixels, grids, merge, tiles = arrays["pixel_values"], arrays["image_grid_thw"], self.merge, []
        if (grids[:, 0] != 1).any() or grids.prod(1).sum() != len(pixels):
            raise DataError("image_grid_thw must give one frame for each image, and count the rows of pixel_values.")
        for image, (_, rows, columns) in zip(np.split(pixels, grids.prod(1).cumsum()[:-1]), grids, strict=True):
            by_token = image.reshape(rows // merge, columns // merge, merge, merge, -1)
            tiles.append(make_tile(by_token.swapaxes(1, 2).reshape(rows, columns, -1), merge, self.window))
        return tiles


def _vision(config: Config, mlp: MlpSpec, norm: NormSpec, mlp_names: dict[str, str]) -> Vision:
    keys, size = config["vision_config"], mlp.hidden_size
    rope = AxialRope.over(size // keys["num_heads"], keys["rope_parameters"]["rope_theta"])
    attention = multi_head(size, keys["num_heads"], rope=rope, qkv="fused")
    blocks, merge = (block(attention, mlp, Norms(norm)),) * keys["depth"], keys["spatial_merge_size"]
    sizes = size * merge**2, config["text_config"]["hidden_size"]
    merger = ProjectorSpec(
        hidden_size=size, merge=merge, norm=norm, sizes=sizes, biases=(True, True), activation="gelu"
    )
    names = within("tower.layers.{layer}", "model.visual.blocks.{layer}", _BLOCK | within("mlp", "mlp", mlp_names))
    names |= within("projectors.0", "model.visual.merger", _MERGER)
    return Vision(
        tower=TowerSpec(hidden_size=size, patch_values=common.patch_values(keys), patch_bias=False, blocks=blocks),
        projectors=(merger,),
        form=GridFormat(image_id=config["image_token_id"], patch_size=keys["patch_size"], merge=merge),
        names=names | {"tower.patch_embedding": "model.visual.patch_embed.proj"},
        rules=common.patch_rule(keys),
    )


def _mlp(keys: Config, **settings: Any) -> MlpSpec:
    settings = {"hidden_size": keys["hidden_size"], "size": keys.get("intermediate_size"), "form": "plain"} | settings
    return MlpSpec(activation=keys["hidden_act"], bias=True, **settings)


def qwen2_vl(config: Config) -> Vision:
    keys = config["vision_config"]
    mlp = _mlp(keys, hidden_size=keys["embed_dim"], size=int(keys["embed_dim"] * keys["mlp_ratio"]))
    return _vision(config, mlp, NormSpec(1e-6, "layer"), {"in_proj": "fc1", "down_proj": "fc2"})


def qwen2_5_vl(config: Config) -> Vision:
    """Qwen2.5-VL: windowed attention in most layers."""
    keys = config["vision_config"]
    plain = _vision(config, _mlp(keys, form="gated"), NormSpec(1e-6), {})
    window, whole = (keys["window_size"] // keys["spatial_merge_size"] // keys["patch_size"], plain.tower.blocks[0])
    patches = (window * keys["spatial_merge_size"]) ** 2
    local = replace(whole, mixer=replace(whole.mixer, window=patches, chunked=True))  # type: ignore[type-var, call-arg]
    blocks = tuple(whole if layer in keys["fullatt_block_indexes"] else local for layer in range(keys["depth"]))
    form = GridFormat(**vars(plain.form) | {"window": window})
    return replace(plain, tower=replace(plain.tower, blocks=blocks), form=form)


def qwen3_vl(config: Config) -> Vision:
    """Qwen3-VL: learned positions, and DeepStack features from several layers."""
    keys = config["vision_config"]
    plain = _vision(config, _mlp(keys), NormSpec(1e-6, "layer"), {"in_proj": "linear_fc1", "down_proj": "linear_fc2"})
    taps, positions = (keys.get("deepstack_visual_indexes") or (), int(keys["num_position_embeddings"] ** 0.5))
    names = {**plain.names, "tower.positions": "model.visual.pos_embed.weight"}
    for number, path in enumerate(["merger", *(f"deepstack_merger_list.{tap}" for tap in range(len(taps)))]):
        names |= within(f"projectors.{number}", f"model.visual.{path}", _LATER_MERGER)
    tower = replace(plain.tower, patch_bias=True, positions=PositionSpec("stretched", positions), taps=tuple(taps))
    deep = (replace(plain.projectors[0], norm_after_merge=True),) * len(taps)
    return replace(plain, tower=tower, projectors=plain.projectors + deep, names=names)


def qwen3_5(config: Config) -> Vision:
    """Qwen3.5: as Qwen3-VL, without DeepStack."""
    return qwen3_vl(config | {"vision_config": config["vision_config"] | {"deepstack_visual_indexes": ()}})
