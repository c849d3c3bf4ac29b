"""Gemma 3's text models: Gemma 2 with normalised queries and keys, and a rope for each type of layer."""

from dataclasses import replace
from typing import Any

from elm.layers.architecture import Architecture
from elm.models.families import gemma2
from elm.models.family import Family, decoder_classes, refuse_unless


def architecture(config: dict[str, Any]) -> Architecture:
    refuse_unless(config, attn_logit_softcapping=None)
    return replace(gemma2.architecture(config), qk_norm="each_head")


CLASSES = decoder_classes("Gemma3Text") | {"causal-lm": "Gemma3ForCausalLM"}
FAMILY = Family(model_type="gemma3_text", architecture=architecture, names=gemma2.NAMES, classes=CLASSES)
