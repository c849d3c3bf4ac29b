"""Qwen3: Llama with each head's queries and keys normalised."""

from dataclasses import replace
from typing import Any

from elm.layers.architecture import Architecture
from elm.models.families import llama
from elm.models.family import Family, decoder_classes


def architecture(config: dict[str, Any]) -> Architecture:
    return replace(llama.with_attention_bias(config, window=config["sliding_window"]), qk_norm="each_head")


FAMILY = Family(model_type="qwen3", architecture=architecture, names=llama.NAMES, classes=decoder_classes("Qwen3"))
