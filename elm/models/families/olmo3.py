"""OLMo 3: OLMo 2 with a window in three layers of four, whose rope is not scaled."""

from dataclasses import replace
from typing import Any

from elm.layers.architecture import Architecture
from elm.models.families import llama, olmo2
from elm.models.family import Family, decoder_classes


def architecture(config: dict[str, Any]) -> Architecture:
    shape = llama.with_attention_bias(config, window=config["sliding_window"])
    return replace(shape, norm_place="output", qk_norm="all_heads")


FAMILY = Family(model_type="olmo3", architecture=architecture, names=olmo2.NAMES, classes=decoder_classes("Olmo3"))
