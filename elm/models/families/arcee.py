"""Arcee's AFM: Llama with a plain MLP."""

from dataclasses import replace
from typing import Any

from elm.layers.architecture import Architecture
from elm.models.families import llama
from elm.models.family import Family, decoder_classes

NAMES = llama.NAMES | llama.PLAIN_MLP_NAMES


def architecture(config: dict[str, Any]) -> Architecture:
    return replace(llama.architecture(config), mlp="plain")


FAMILY = Family(model_type="arcee", architecture=architecture, names=NAMES, classes=decoder_classes("Arcee"))
