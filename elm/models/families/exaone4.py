"""EXAONE 4: norms after each part. Where some layers slide, the others have no rope."""

from dataclasses import replace
from typing import Any

from elm.layers.architecture import Architecture
from elm.models.families import llama, olmo2
from elm.models.family import Family, decoder_classes


def architecture(config: dict[str, Any]) -> Architecture:
    shape = llama.shape(config, window=config["sliding_window"])
    layers = (kind if kind.window == config["sliding_window"] else replace(kind, rope=None) for kind in shape.layers)
    return replace(shape, layers=tuple(layers), norm_place="output", qk_norm="each_head")


FAMILY = Family(model_type="exaone4", architecture=architecture, names=olmo2.NAMES, classes=decoder_classes("Exaone4"))
