"""Helpers that the vision towers share."""

from typing import Any

from elm.errors import CheckpointError
from elm.layers.encoders import PositionSpec, TowerSpec
from elm.models import common
from elm.models.common import Config, in_layers
from elm.models.rules import Flatten, Rule

_CLIP_BLOCK = {
    "attention_norm": "layer_norm1",
    "attention": "self_attn",
    "attention.o_proj": "self_attn.out_proj",
    "mlp_norm": "layer_norm2",
    "mlp.in_proj": "mlp.fc1",
    "mlp.down_proj": "mlp.fc2",
}
CLIP_NAMES = in_layers(_CLIP_BLOCK, "encoder.layers") | {
    "patch_embedding": "embeddings.patch_embedding",
    "class_token": "embeddings.class_embedding",
    "positions": "embeddings.position_embedding.weight",
    "input_norm": "pre_layrnorm",
    "output_norm": "post_layernorm",
}


def square_tower(config: Config, **settings: Any) -> TowerSpec:
    """Read SigLIP's tower. `settings` override its fields, for CLIP and others."""
    defaults = {
        "blocks": (common.plain_block(config),) * config["num_hidden_layers"],
        "positions": PositionSpec("fixed", config["image_size"] // config["patch_size"]),
        "output_norm": common.layer_norm(config),
    }
    return TowerSpec(hidden_size=config["hidden_size"], patch_values=patch_values(config), **defaults | settings)


def clip_tower(config: Config) -> TowerSpec:
    return square_tower(config, patch_bias=False, class_token=True, input_norm=common.layer_norm(config))


def patch_values(config: Config) -> int:
    if (channels := config.get("num_channels", config.get("in_channels", 3))) != 3:
        raise CheckpointError(f"its images have {channels} channels, but elm reads RGB.")
    return 3 * config.get("temporal_patch_size", 1) * config["patch_size"] ** 2


def patch_rule(config: Config) -> dict[str, Rule]:
    """The patch embedding is stored as a convolution's kernel."""
    frames = (config["temporal_patch_size"],) if "temporal_patch_size" in config else ()
    return {"tower.patch_embedding.weight": Rule((Flatten((3, *frames, config["patch_size"], config["patch_size"])),))}


def square_sizes(config: Config) -> dict[str, Any]:
    """Return the sizes of a `SquareFormat`."""
    return {"patch_size": config["patch_size"], "image_size": config["image_size"]}


def require_type(config: Config, *known: str) -> None:
    if config["model_type"] not in known:
        raise CheckpointError(f"its vision tower is a {config['model_type']}, but elm computes {' or '.join(known)}.")


def feature_depth(config: Config) -> int:
    """Return how many of the tower's layers lie before `vision_feature_layer`."""
    layer, count = config["vision_feature_layer"], config["vision_config"]["num_hidden_layers"]
    if not isinstance(layer, int) or not 0 < (depth := layer if layer >= 0 else count + 1 + layer) <= count:
        raise CheckpointError(f"its vision_feature_layer is {layer}, but elm takes the output of one layer.")
    return depth


def layers_from(first: int, config: Config, stack: str) -> tuple[str, ...]:
    return tuple(rf"{stack}\.layers\.{layer}" for layer in range(first, config["num_hidden_layers"]))
