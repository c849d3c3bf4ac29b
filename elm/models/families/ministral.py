"""Ministral 8B: Mistral with a window in some layers only."""

from typing import Any

from elm.layers.architecture import Architecture
from elm.models.families import llama
from elm.models.family import Family, decoder_classes


def architecture(config: dict[str, Any]) -> Architecture:
    return llama.shape(config, window=config["sliding_window"])


FAMILY = Family(
    model_type="ministral", architecture=architecture, names=llama.NAMES, classes=decoder_classes("Ministral")
)
