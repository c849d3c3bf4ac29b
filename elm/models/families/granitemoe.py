"""Granite's mixtures of experts, which store all of a layer's experts in two tensors."""

from typing import Any

from elm.layers.architecture import Architecture
from elm.models.families import granite, llama, mixtral
from elm.models.family import Family, generator_classes
from elm.models.rules import Rule, Split, Stack

_MOE = "model.layers.{layer}.block_sparse_moe"
NAMES = llama.NAMES | {
    "layers.{layer}.mlp.router": f"{_MOE}.router.layer",
    "layers.{layer}.mlp.gate_experts": _MOE + ".experts.{expert}.gate_proj",
    "layers.{layer}.mlp.up_experts": _MOE + ".experts.{expert}.up_proj",
    "layers.{layer}.mlp.down_experts": _MOE + ".experts.{expert}.down_proj",
}
RULES = {
    "layers.{layer}.mlp.gate_experts.weight": Rule((Stack(), Split(0, 2)), f"{_MOE}.input_linear.weight"),
    "layers.{layer}.mlp.up_experts.weight": Rule((Stack(), Split(1, 2)), f"{_MOE}.input_linear.weight"),
    "layers.{layer}.mlp.down_experts.weight": Rule((Stack(),), f"{_MOE}.output_linear.weight"),
}
RENAMES = {
    r"\.experts\.gate_up_proj$": ".input_linear.weight",
    r"\.experts\.down_proj$": ".output_linear.weight",
    r"\.router\.weight$": ".router.layer.weight",
}


def architecture(config: dict[str, Any]) -> Architecture:
    return mixtral.with_experts(config, granite.architecture(config | {"mlp_bias": False}))


HELD = {r"\.router\.layer\b": ".router"}
FAMILY = Family(
    model_type="granitemoe",
    architecture=architecture,
    names=NAMES,
    rules=RULES,
    classes=generator_classes("GraniteMoe"),
    renames=RENAMES,
    held=HELD,
)
