"""Gemma 3's text models: Gemma 2 with normalised queries and keys, and a rope for each type of layer."""

from dataclasses import replace
from typing import Any

from elm.layers.architecture import Architecture
from elm.models.families import gemma2
from elm.models.family import Family, decoder_classes, refuse_unless
from elm.models.vision.gemma3 import vision
from elm.models.wrapper import Wrapper, wrapper_classes


def architecture(config: dict[str, Any]) -> Architecture:
    refuse_unless(config, attn_logit_softcapping=None)
    return replace(gemma2.architecture(config), qk_norm="each_head")


CLASSES = decoder_classes("Gemma3Text") | {"causal-lm": "Gemma3ForCausalLM"}
WRAPPER = Wrapper(
    model_type="gemma3",
    text_type="gemma3_text",
    classes=wrapper_classes("Gemma3", classifier=True),
    towers=("vision_tower", "multi_modal_projector"),
    renames={r"vision_tower\.vision_model\.": "vision_tower."},
    unread=("final_logit_softcapping",),
    vision=vision,
)
FAMILY = Family(
    model_type="gemma3_text",
    architecture=architecture,
    names=gemma2.NAMES,
    classes=CLASSES,
    wrappers=(WRAPPER,),
)
