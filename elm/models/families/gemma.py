"""Gemma 1 and CodeGemma: Llama with a scaled table, and norms that store their weight less 1."""

from dataclasses import replace
from typing import Any

from elm.layers.architecture import Architecture
from elm.models.families import llama
from elm.models.family import Family, decoder_classes, refuse_unless


def architecture(config: dict[str, Any]) -> Architecture:
    refuse_unless(config, use_bidirectional_attention=False)
    return replace(llama.with_attention_bias(config), norm="rms_plus_one", embedding_scale=config["hidden_size"] ** 0.5)


FAMILY = Family(model_type="gemma", architecture=architecture, names=llama.NAMES, classes=decoder_classes("Gemma"))
