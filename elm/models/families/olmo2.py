"""OLMo 2: norms after attention and the MLP, and over all heads' queries and keys."""

from dataclasses import replace
from typing import Any

from elm.layers.architecture import Architecture
from elm.models.families import llama
from elm.models.family import Family, decoder_classes

NAMES = llama.NAMES | {
    "layers.{layer}.attention_output_norm": "model.layers.{layer}.post_attention_layernorm",
    "layers.{layer}.mlp_output_norm": "model.layers.{layer}.post_feedforward_layernorm",
}


def architecture(config: dict[str, Any]) -> Architecture:
    return replace(llama.with_attention_bias(config), norm_place="output", qk_norm="all_heads")


FAMILY = Family(model_type="olmo2", architecture=architecture, names=NAMES, classes=decoder_classes("Olmo2"))
