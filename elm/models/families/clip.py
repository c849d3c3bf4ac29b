"""CLIP and SigLIP: a text encoder and an image encoder, whose embeddings can be compared."""

from elm.data.media.images import SquareFormat
from elm.layers.encoders import TowerSpec
from elm.layers.spec import EmbeddingSpec, ModelSpec
from elm.models import common
from elm.models.common import Config, within
from elm.models.families import family
from elm.models.family import refuse_unless
from elm.models.rules import squeezed
from elm.models.vision import Readout, Vision
from elm.models.vision import common as towers

_TEXT_NAMES = {name: f"text_model.{path}" for name, path in towers.CLIP_NAMES.items() if name.startswith("layers")}
_TEXT_NAMES |= {
    "embedding": "text_model.embeddings.token_embedding",
    "position_embedding": "text_model.embeddings.position_embedding",
    "norm": "text_model.final_layer_norm",
    "similarity.scale": "logit_scale",
}
_CLIP_NAMES = _TEXT_NAMES | {"text_head": "text_projection", "image_head": "visual_projection"}
_SIGLIP_HEAD = {
    "probe": "probe",
    "qkv_proj": "attention.in_proj",
    "qkv_proj.weight": "attention.in_proj_weight",
    "qkv_proj.bias": "attention.in_proj_bias",
    "o_proj": "attention.out_proj",
    "norm": "layernorm",
    "mlp.in_proj": "mlp.fc1",
    "mlp.down_proj": "mlp.fc2",
}
_SIGLIP_NAMES = _TEXT_NAMES | within("image_head", "vision_model.head", _SIGLIP_HEAD)
_SIGLIP_NAMES |= {"text_head": "text_model.head", "similarity.bias": "logit_bias"}
_SIGLIP_RULES = {"image_head.probe": squeezed(0, 0), "similarity.scale": squeezed(0), "similarity.bias": squeezed(0)}


def _vision(keys: Config, tower: TowerSpec, readout: Readout) -> Vision:
    names, rules = within("tower", "vision_model", towers.CLIP_NAMES), towers.patch_rule(keys)
    form = SquareFormat(image_id=-1, merge=1, **towers.square_sizes(keys))
    return Vision(tower=tower, projectors=(), form=form, readout=readout, names=names, rules=rules)


def _clip_vision(config: Config) -> Vision:
    keys, end_id = config["vision_config"], config["text_config"]["eos_token_id"]
    # The first published configs give 2 for the end token, which really has the largest id.
    end_id = config["text_config"]["vocab_size"] - 1 if end_id == 2 else end_id
    return _vision(keys, towers.clip_tower(keys), Readout(config["projection_dim"], end_id))


def _siglip_vision(config: Config) -> Vision:
    keys = config["vision_config"]
    refuse_unless(keys, vision_use_head=True)
    refuse_unless(config["text_config"], projection_size=keys["hidden_size"])
    return _vision(keys, towers.square_tower(keys), Readout(keys["hidden_size"], None))


@family("clip", {"embedding": "CLIPModel"}, _CLIP_NAMES, vision=_clip_vision, prefix="clip")
def clip(config: Config, *, causal: bool = True) -> ModelSpec:
    """CLIP: a text encoder and an image encoder, whose embeddings can be compared."""
    text = config["text_config"] | {"initializer_range": 0.02, "tie_word_embeddings": False}
    blocks = [common.plain_block(text, causal=causal)] * text["num_hidden_layers"]
    return common.model(text, blocks, common.layer_norm(text), EmbeddingSpec(first_position=0))


@family(
    "siglip", {"embedding": "SiglipModel"}, _SIGLIP_NAMES, vision=_siglip_vision, rules=_SIGLIP_RULES, prefix="siglip"
)
def siglip(config: Config) -> ModelSpec:
    """SigLIP: like CLIP, with texts padded to one length, and patches pooled by attention."""
    return clip(config, causal=False)
