"""Apertus: normalised queries and keys, and a plain MLP with a learned activation."""

from dataclasses import replace
from typing import Any

from elm.layers.architecture import Architecture
from elm.models.families import llama
from elm.models.family import Family, generator_classes

NAMES = llama.NAMES | llama.PLAIN_MLP_NAMES
NAMES |= {
    "layers.{layer}.attention_norm": "model.layers.{layer}.attention_layernorm",
    "layers.{layer}.mlp_norm": "model.layers.{layer}.feedforward_layernorm",
}


def architecture(config: dict[str, Any]) -> Architecture:
    return replace(llama.with_attention_bias(config), qk_norm="each_head", mlp="plain")


FAMILY = Family(model_type="apertus", architecture=architecture, names=NAMES, classes=generator_classes("Apertus"))
