"""Mistral: Llama with a sliding window."""

from typing import Any

from elm.layers.architecture import Architecture
from elm.models.families import llama
from elm.models.family import Family, decoder_classes
from elm.models.vision import llava, pixtral
from elm.models.wrapper import Wrapper, wrapper_classes


def architecture(config: dict[str, Any]) -> Architecture:
    return llama.shape(config, window=config["sliding_window"])


WRAPPER = Wrapper(
    model_type="mistral3",
    text_type="mistral",
    classes=wrapper_classes("Mistral3"),
    towers=("vision_tower", "multi_modal_projector"),
    vision=pixtral.vision,
)
FAMILY = Family(
    model_type="mistral",
    architecture=architecture,
    names=llama.NAMES,
    classes=decoder_classes("Mistral"),
    wrappers=(WRAPPER, llava.WRAPPER),
)
