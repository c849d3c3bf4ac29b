"""The Vision Transformer."""

from typing import Any

from elm.data.media.images import SquareFormat
from elm.errors import CheckpointError
from elm.layers.spec import ModelSpec
from elm.models import common
from elm.models.common import Config, in_layers, within
from elm.models.families import family
from elm.models.rules import squeezed
from elm.models.vision import Vision
from elm.models.vision import common as towers

_BLOCK = {"attention_norm": "layernorm_before", "attention": "attention", "mlp_norm": "layernorm_after"}
_BLOCK |= {"mlp.in_proj": "mlp.fc1", "mlp.down_proj": "mlp.fc2"}
_TOWER = in_layers(_BLOCK, "layers") | {
    "patch_embedding": "embeddings.patch_embeddings.projection",
    "class_token": "embeddings.cls_token",
    "positions": "embeddings.position_embeddings",
    "output_norm": "layernorm",
}
# From the published names to those of transformers' modules, which PEFT uses.
_RENAMES = {
    r"encoder\.layer\.": "layers.",
    r"attention\.attention\.([qkv])(uery|ey|alue)\b": r"attention.\1_proj",
    r"attention\.output\.dense": "attention.o_proj",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
}


def _side(config: Config, key: str) -> int:
    """A size is one number, or a height and a width."""
    if isinstance(size := config[key], int):
        return size
    if len(set(size)) != 1:
        raise CheckpointError(f"its {key} is {list(size)}, but elm supports only squares.")
    return size[0]


def _vision(config: Config) -> Vision:
    config = config | {key: _side(config, key) for key in ("image_size", "patch_size")}
    blocks = (common.plain_block(config, qkv_bias=config["qkv_bias"]),) * config["num_hidden_layers"]
    return Vision(
        tower=towers.square_tower(config, blocks=blocks, class_token=True, init_std=config["initializer_range"]),
        projectors=(),
        form=SquareFormat(image_id=0, merge=1, **towers.square_sizes(config)),
        names=within("tower", "vit", _TOWER),
        rules=towers.patch_rule(config) | {"tower.class_token": squeezed(0, 0), "tower.positions": squeezed(0)},
    )


@family(
    "vit",
    {"image-classification": "ViTForImageClassification"},
    {"classifier": "classifier"},
    vision=_vision,
    prefix="vit",
    renames=_RENAMES,
    spare=("pooler", r"embeddings\.mask_token"),
    dropout=common.BERT_DROPOUT,
)
def vit(config: Config) -> ModelSpec:
    """ViT: an encoder over an image's patches, with a classification head."""
    # The spec is only for planning, where each patch counts as a token.
    tower = _vision(config).tower
    assert tower.fixed_patches and tower.output_norm
    sizes: Any = {"vocab_size": 1, "hidden_size": tower.hidden_size, "max_positions": tower.fixed_patches}
    return ModelSpec(**sizes, init_std=tower.init_std, blocks=tower.blocks, norm=tower.output_norm)
