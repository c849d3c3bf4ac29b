"""Granite: Llama with four multipliers."""

from dataclasses import replace
from typing import Any

from elm.layers.architecture import Architecture
from elm.models.families import llama
from elm.models.family import Family, decoder_classes


def architecture(config: dict[str, Any]) -> Architecture:
    return replace(
        llama.architecture(config),
        embedding_scale=config["embedding_multiplier"],
        attention_scale=config["attention_multiplier"],
        residual_scale=config["residual_multiplier"],
        logit_scale=1 / config["logits_scaling"],
    )


FAMILY = Family(model_type="granite", architecture=architecture, names=llama.NAMES, classes=decoder_classes("Granite"))
