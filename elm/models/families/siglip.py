"""SigLIP: like CLIP, with texts padded to one length, and patches pooled by attention."""

from typing import Any

from elm.layers.spec import ModelSpec
from elm.models.families import clip
from elm.models.family import Family, refuse_unless
from elm.models.rules import Rule, Squeeze
from elm.models.vision import Readout, Vision, common, within

_HEAD = {
    "probe": "probe",
    "qkv_proj": "attention.in_proj",
    "qkv_proj.weight": "attention.in_proj_weight",
    "qkv_proj.bias": "attention.in_proj_bias",
    "o_proj": "attention.out_proj",
    "norm": "layernorm",
    "mlp.in_proj": "mlp.fc1",
    "mlp.down_proj": "mlp.fc2",
}
NAMES = clip.TEXT_NAMES | within("image_head", "vision_model.head", _HEAD)
NAMES |= {"text_head": "text_model.head", "similarity.bias": "logit_bias"}


def architecture(config: dict[str, Any]) -> ModelSpec:
    return clip.text_model(config, causal=False)


def vision(config: dict[str, Any]) -> Vision:
    own = config["vision_config"]
    refuse_unless(own, vision_use_head=True)
    refuse_unless(config["text_config"], projection_size=own["hidden_size"])
    return clip.with_tower(own, tower=common.square_tower(own), readout=Readout(own["hidden_size"], end_id=None))


FAMILY = Family(
    model_type="siglip",
    architecture=architecture,
    vision=vision,
    names=NAMES,
    rules={"image_head.probe": Rule((Squeeze(0), Squeeze(0))), "similarity.scale": Rule((Squeeze(0),))}
    | {"similarity.bias": Rule((Squeeze(0),))},
    classes={"embedding": "SiglipModel"},
    prefix="siglip",
)
