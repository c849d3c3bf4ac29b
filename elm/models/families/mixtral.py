"""Mixtral: Mistral with experts in every layer."""

from dataclasses import replace
from typing import Any

from elm.layers.architecture import Architecture, Experts
from elm.models.families import llama, mistral
from elm.models.family import Family, decoder_classes

NAMES = llama.NAMES | {
    "layers.{layer}.mlp.router": "model.layers.{layer}.block_sparse_moe.gate",
    "layers.{layer}.mlp.gate_experts": "model.layers.{layer}.block_sparse_moe.experts.{expert}.w1",
    "layers.{layer}.mlp.up_experts": "model.layers.{layer}.block_sparse_moe.experts.{expert}.w3",
    "layers.{layer}.mlp.down_experts": "model.layers.{layer}.block_sparse_moe.experts.{expert}.w2",
}
RENAMES = {r"\.mlp\.(?=(gate|experts|shared_experts)\.|e_score)": ".block_sparse_moe."}
HELD = {r"\.block_sparse_moe\b": ".mlp"}


def read_experts(config: dict[str, Any], mlp_size: int, normalized: bool) -> Experts:
    return Experts(
        count=config["num_local_experts"],
        chosen=config["num_experts_per_tok"],
        mlp_size=mlp_size,
        normalized=normalized,
        balance_weight=config["router_aux_loss_coef"],
    )


def with_experts(config: dict[str, Any], dense: Architecture) -> Architecture:
    """Experts in place of every MLP."""
    layers = tuple(replace(kind, sparse=True) for kind in dense.layers)
    return replace(dense, layers=layers, experts=read_experts(config, dense.mlp_size, normalized=True))


def architecture(config: dict[str, Any]) -> Architecture:
    return with_experts(config, mistral.architecture(config))


FAMILY = Family(
    model_type="mixtral",
    architecture=architecture,
    names=NAMES,
    classes=decoder_classes("Mixtral"),
    renames=RENAMES,
    held=HELD,
)
