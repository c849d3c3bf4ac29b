"""GLM-4-0414: norms on both sides, a fused MLP, and a rope on neighbouring features of half of each head."""

from typing import Any

from elm.layers.block import BlockSpec, Norms
from elm.layers.norm import NormSpec
from elm.layers.spec import ModelSpec
from elm.models import common
from elm.models.families import llama
from elm.models.family import Family, decoder_classes

NAMES = llama.NAMES | {
    "layers.{layer}.attention_output_norm": "model.layers.{layer}.post_self_attn_layernorm",
    "layers.{layer}.mlp_output_norm": "model.layers.{layer}.post_mlp_layernorm",
}


def architecture(config: dict[str, Any]) -> ModelSpec:
    norm = NormSpec(config["rms_norm_eps"])
    block = BlockSpec(
        mixer=common.attention(config, partial_rotary=True, interleaved=True, output_bias=False),
        mixer_norms=Norms(norm, norm),
        feed_forward=common.mlp(config, form="fused"),
        feed_forward_norms=Norms(norm, norm),
    )
    return common.decoder(config, [block] * config["num_hidden_layers"], norm)


FAMILY = Family(model_type="glm4", architecture=architecture, names=NAMES, classes=decoder_classes("Glm4"))
