"""Qwen3.5's text models with experts in every layer."""

from dataclasses import replace
from typing import Any

from elm.layers.spec import ModelSpec
from elm.models.families import qwen2_moe, qwen3_5
from elm.models.vision import qwen
from elm.models.wrapper import Wrapper, wrapper_classes


def architecture(config: dict[str, Any]) -> ModelSpec:
    experts = [qwen2_moe.experts(config, normalized=True)] * config["num_hidden_layers"]
    return qwen3_5.hybrid(config, qwen3_5.multi_axis_rope(config), experts)


WRAPPER = Wrapper(
    model_type="qwen3_5_moe",
    text_type="qwen3_5_moe_text",
    classes=wrapper_classes("Qwen3_5Moe"),
    towers=("visual",),
    vision=qwen.without_taps,
)
FAMILY = replace(
    qwen3_5.FAMILY,
    model_type="qwen3_5_moe_text",
    architecture=architecture,
    names=qwen3_5.NAMES | qwen2_moe.NAMES,
    classes={"causal-lm": "Qwen3_5MoeForCausalLM", "embedding": "Qwen3_5MoeTextModel"},
    wrappers=(WRAPPER,),
)
