"""Seed-OSS: Llama with a setting of its own for the bias of attention's output."""

from dataclasses import replace
from typing import Any

from elm.layers.architecture import Architecture
from elm.models.families import llama
from elm.models.family import Family, decoder_classes


def architecture(config: dict[str, Any]) -> Architecture:
    return replace(llama.architecture(config), output_bias=config["attention_out_bias"])


FAMILY = Family(
    model_type="seed_oss",
    architecture=architecture,
    names=llama.NAMES,
    classes=decoder_classes("SeedOss"),
    dropout={
        "attention": "attention_dropout",
        **dict.fromkeys(("mixer_output", "feed_forward_output"), "residual_dropout"),
    },
)
