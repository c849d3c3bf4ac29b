"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from dataclasses import replace
from typing import Any

from elm.layers.architecture import Architecture
from elm.models.families import llama
from elm.models.family import Family, decoder_classes
from elm.models.vision import llava


def architecture(config: dict[str, Any]) -> Architecture:
    return replace(llama.shape(config, window=config["sliding_window"]), qkv_bias=True)


FAMILY = Family(
    model_type="qwen2",
    architecture=architecture,
    names=llama.NAMES,
    classes=decoder_classes("Qwen2"),
    wrappers=(llava.WRAPPER,),
)
