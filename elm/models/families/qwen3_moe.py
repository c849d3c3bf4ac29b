"""Qwen3 with experts in some or all layers."""

from dataclasses import replace
from typing import Any

from elm.layers.architecture import Architecture
from elm.models.families import llama, mixtral, qwen3
from elm.models.family import Family, decoder_classes

NAMES = llama.NAMES | {
    "layers.{layer}.mlp.router": "model.layers.{layer}.mlp.gate",
    "layers.{layer}.mlp.gate_experts": "model.layers.{layer}.mlp.experts.{expert}.gate_proj",
    "layers.{layer}.mlp.up_experts": "model.layers.{layer}.mlp.experts.{expert}.up_proj",
    "layers.{layer}.mlp.down_experts": "model.layers.{layer}.mlp.experts.{expert}.down_proj",
}


def architecture(config: dict[str, Any]) -> Architecture:
    dense, step, plain = qwen3.architecture(config), config["decoder_sparse_step"], config["mlp_only_layers"]
    layers = (replace(kind, sparse=(at + 1) % step == 0 and at not in plain) for at, kind in enumerate(dense.layers))
    experts = mixtral.read_experts(config, config["moe_intermediate_size"], config["norm_topk_prob"])
    return replace(dense, layers=tuple(layers), experts=experts)


FAMILY = Family(model_type="qwen3_moe", architecture=architecture, names=NAMES, classes=decoder_classes("Qwen3Moe"))
