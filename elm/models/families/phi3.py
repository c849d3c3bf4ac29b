"""Phi-3 and Phi-4: Llama with fused projections."""

from dataclasses import replace
from typing import Any

from elm.layers.architecture import Architecture
from elm.models.families import llama
from elm.models.family import Family, decoder_classes


def architecture(config: dict[str, Any]) -> Architecture:
    shape = llama.shape(config, window=config["sliding_window"], partial_rotary=True)
    return replace(shape, qkv="fused", mlp="fused")


FAMILY = Family(
    model_type="phi3",
    architecture=architecture,
    names=llama.NAMES,
    classes=decoder_classes("Phi3"),
    dropout={"attention": "attention_dropout", **dict.fromkeys(("mixer_output", "feed_forward_output"), "resid_pdrop")},
)
