"""What towers share."""

from collections.abc import Mapping
from typing import Any

from elm.errors import CheckpointError
from elm.layers.block import BlockSpec
from elm.layers.encoders import PositionSpec, TowerSpec
from elm.layers.ffn.mlp import MlpSpec
from elm.layers.mixers.attention import AttentionSpec
from elm.layers.norm import NormSpec
from elm.models import common
from elm.models.rules import Flatten, Rule
from elm.models.vision import within

_CLIP_BLOCK = {
    "attention_norm": "layer_norm1",
    "attention": "self_attn",
    "attention.o_proj": "self_attn.out_proj",
    "mlp_norm": "layer_norm2",
    "mlp.in_proj": "mlp.fc1",
    "mlp.down_proj": "mlp.fc2",
}
CLIP_NAMES = within("layers.{layer}", "encoder.layers.{layer}", _CLIP_BLOCK) | {
    "patch_embedding": "embeddings.patch_embedding",
    "class_token": "embeddings.class_embedding",
    "positions": "embeddings.position_embedding.weight",
    "input_norm": "pre_layrnorm",
    "output_norm": "post_layernorm",
}


def attention(hidden_size: int, heads: int, **settings: Any) -> AttentionSpec:
    defaults = {"kv_heads": heads, "head_size": hidden_size // heads, "qkv_bias": True, "output_bias": True}
    return AttentionSpec(hidden_size=hidden_size, heads=heads, **{"causal": False, **defaults, **settings})


def plain_block(config: Mapping[str, Any], **settings: Any) -> BlockSpec:
    """As in ViT: layer norms, biases, and an MLP with no gate. `settings` are the attention's."""
    size, norm = config["hidden_size"], NormSpec(config["layer_norm_eps"], "layer")
    mlp = MlpSpec(
        hidden_size=size, size=config["intermediate_size"], activation=config["hidden_act"], form="plain", bias=True
    )
    return common.block(attention(size, config["num_attention_heads"], **settings), mlp, norm)


def square_tower(config: Mapping[str, Any], **settings: Any) -> TowerSpec:
    """SigLIP's tower. `settings` override its fields, for CLIP and others."""
    own = {
        "blocks": (plain_block(config),) * config["num_hidden_layers"],
        "positions": PositionSpec("fixed", config["image_size"] // config["patch_size"]),
        "output_norm": NormSpec(config["layer_norm_eps"], "layer"),
    }
    return TowerSpec(hidden_size=config["hidden_size"], patch_values=patch_values(config), **own | settings)


def clip_tower(config: Mapping[str, Any]) -> TowerSpec:
    norm = NormSpec(config["layer_norm_eps"], "layer")
    return square_tower(config, patch_bias=False, class_token=True, input_norm=norm)


def patch_values(config: Mapping[str, Any]) -> int:
    if (channels := config.get("num_channels", config.get("in_channels", 3))) != 3:
        raise CheckpointError(f"its images have {channels} channels, and elm reads RGB.")
    return 3 * config.get("temporal_patch_size", 1) * config["patch_size"] ** 2


def convolution_rule(config: Mapping[str, Any]) -> Rule:
    """The patch embedding is stored as a convolution's kernel."""
    frames = (config["temporal_patch_size"],) if "temporal_patch_size" in config else ()
    return Rule((Flatten((3, *frames, config["patch_size"], config["patch_size"])),))


def require_type(config: Mapping[str, Any], *known: str) -> None:
    if config["model_type"] not in known:
        raise CheckpointError(f"its vision tower is a {config['model_type']}, and elm computes {' or '.join(known)}.")


def feature_depth(config: Mapping[str, Any]) -> int:
    """How many of the tower's layers lie before `vision_feature_layer`."""
    layer, count = config["vision_feature_layer"], config["vision_config"]["num_hidden_layers"]
    if not isinstance(layer, int) or not 0 < (depth := layer if layer >= 0 else count + 1 + layer) <= count:
        raise CheckpointError(f"its vision_feature_layer is {layer}, and elm takes the output of one layer.")
    return depth


def layers_from(first: int, config: Mapping[str, Any], stack: str) -> tuple[str, ...]:
    return tuple(rf"{stack}\.layers\.{layer}" for layer in range(first, config["num_hidden_layers"]))
