"""ViT: an encoder over an image's patches, with a head over labels."""

from typing import Any

from elm.data.media.images import SquareFormat
from elm.errors import CheckpointError
from elm.layers.spec import ModelSpec
from elm.models.family import Family
from elm.models.rules import Rule, Squeeze
from elm.models.vision import Vision, common, within

_BLOCK = {"attention_norm": "layernorm_before", "attention": "attention", "mlp_norm": "layernorm_after"}
_BLOCK |= {"mlp.in_proj": "mlp.fc1", "mlp.down_proj": "mlp.fc2"}
_TOWER = within("layers.{layer}", "layers.{layer}", _BLOCK) | {
    "patch_embedding": "embeddings.patch_embeddings.projection",
    "class_token": "embeddings.cls_token",
    "positions": "embeddings.position_embeddings",
    "output_norm": "layernorm",
}
# The published names, each with that of transformers' module, by which PEFT knows it.
RENAMES = {
    r"encoder\.layer\.": "layers.",
    r"attention\.attention\.([qkv])(uery|ey|alue)\b": r"attention.\1_proj",
    r"attention\.output\.dense": "attention.o_proj",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
}


def _side(config: dict[str, Any], key: str) -> int:
    """A size is one number, or a height and a width."""
    if isinstance(size := config[key], int):
        return size
    if len(set(size)) != 1:
        raise CheckpointError(f"its {key} is {list(size)}, and elm supports only squares.")
    return size[0]


def vision(config: dict[str, Any]) -> Vision:
    config = config | {key: _side(config, key) for key in ("image_size", "patch_size")}
    blocks = (common.plain_block(config, qkv_bias=config["qkv_bias"]),) * config["num_hidden_layers"]
    return Vision(
        tower=common.square_tower(config, blocks=blocks, class_token=True, init_std=config["initializer_range"]),
        projectors=(),
        form=SquareFormat(image_id=0, patch_size=config["patch_size"], merge=1, image_size=config["image_size"]),
        names=within("tower", "vit", _TOWER),
        rules={
            "tower.patch_embedding.weight": common.convolution_rule(config),
            "tower.class_token": Rule((Squeeze(0), Squeeze(0))),
            "tower.positions": Rule((Squeeze(0),)),
        },
    )


def architecture(config: dict[str, Any]) -> ModelSpec:
    """The tower's shape, for planning. Each patch counts as a token."""
    tower = vision(config).tower
    assert tower.fixed_patches and tower.output_norm
    sizes: Any = {"vocab_size": 1, "hidden_size": tower.hidden_size, "max_positions": tower.fixed_patches}
    return ModelSpec(**sizes, init_std=tower.init_std, blocks=tower.blocks, norm=tower.output_norm)


FAMILY = Family(
    model_type="vit",
    architecture=architecture,
    vision=vision,
    names={"classifier": "classifier"},
    classes={"image-classification": "ViTForImageClassification"},
    prefix="vit",
    renames=RENAMES,
    spare=("pooler", r"embeddings\.mask_token"),
    dropout={
        "attention": "attention_probs_dropout_prob",
        **dict.fromkeys(("embedding", "mixer_output", "feed_forward_output"), "hidden_dropout_prob"),
    },
)
