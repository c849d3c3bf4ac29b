"""The text model of Qwen3-VL with experts."""

from dataclasses import replace
from typing import Any

from elm.layers.architecture import Architecture
from elm.models.families import qwen3_moe, qwen3_vl
from elm.models.family import Family
from elm.models.rules import fused_experts
from elm.models.wrapper import wrapper_classes

_EXPERTS = "layers.{layer}.mlp", "model.layers.{layer}.mlp.experts"


def architecture(config: dict[str, Any]) -> Architecture:
    always = {"norm_topk_prob": True, "num_local_experts": config["num_experts"]}
    return qwen3_vl.architecture(config | always, qwen3_moe.architecture)


WRAPPER = replace(
    qwen3_vl.WRAPPER, model_type="qwen3_vl_moe", text_type="qwen3_vl_moe_text", classes=wrapper_classes("Qwen3VLMoe")
)
FAMILY = Family(
    model_type="qwen3_vl_moe_text",
    architecture=architecture,
    names=qwen3_moe.NAMES,
    rules=fused_experts(*_EXPERTS, transposed=True),
    other_rules=fused_experts(*_EXPERTS),
    classes={"embedding": "Qwen3VLMoeTextModel", "causal-lm": "Qwen3VLMoeForConditionalGeneration"},
    wrappers=(WRAPPER,),
)
