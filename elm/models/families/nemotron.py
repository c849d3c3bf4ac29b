"""Nemotron-4 and Minitron: layer norms that store their weight less 1, partial rotary, and a plain MLP."""

from typing import Any

from elm.layers.norm import NormSpec
from elm.layers.spec import ModelSpec
from elm.models import common
from elm.models.families import llama, require
from elm.models.family import Family, decoder_classes

NAMES = llama.NAMES | llama.PLAIN_MLP_NAMES


def architecture(config: dict[str, Any]) -> ModelSpec:
    require(config, "num_key_value_heads")
    norm = NormSpec(config["norm_eps"], "layer_plus_one")
    mlp = common.mlp(config, form="plain", bias=config["mlp_bias"])
    block = common.block(common.attention(config, partial_rotary=True), mlp, norm)
    return common.decoder(config, [block] * config["num_hidden_layers"], norm)


FAMILY = Family(model_type="nemotron", architecture=architecture, names=NAMES, classes=decoder_classes("Nemotron"))
