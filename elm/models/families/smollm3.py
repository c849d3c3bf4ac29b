"""SmolLM3: Llama with no rope in every fourth layer."""

from dataclasses import replace
from typing import Any

from elm.layers.architecture import Architecture
from elm.models.families import llama
from elm.models.family import Family, decoder_classes


def architecture(config: dict[str, Any]) -> Architecture:
    shape = llama.with_attention_bias(config, window=config["sliding_window"])
    # Despite its name, the list has a 1 for each layer with a rope.
    rotary = config["no_rope_layers"]
    layers = tuple(kind if rotary[at] else replace(kind, rope=None) for at, kind in enumerate(shape.layers))
    return replace(shape, layers=layers, mlp_bias=config["mlp_bias"])


FAMILY = Family(model_type="smollm3", architecture=architecture, names=llama.NAMES, classes=decoder_classes("SmolLM3"))
