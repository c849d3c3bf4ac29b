"""Qwen1.5-MoE and Qwen2-MoE: experts beside a shared one, which has a gate."""

from dataclasses import replace
from typing import Any

from elm.layers.ffn.mlp import FeedForwardSpec
from elm.layers.ffn.moe import MoESpec, RouterSpec
from elm.layers.norm import NormSpec
from elm.layers.spec import ModelSpec
from elm.models import common
from elm.models.families import qwen3_moe
from elm.models.family import Family, decoder_classes

NAMES = qwen3_moe.NAMES | {"layers.{layer}.mlp.shared_experts": "model.layers.{layer}.mlp.shared_expert"}


def experts(config: dict[str, Any], normalized: bool) -> MoESpec:
    router = RouterSpec(
        num_experts=config["num_experts"],
        top_k=config["num_experts_per_tok"],
        normalized=normalized,
        balance_weight=config["router_aux_loss_coef"],
    )
    return MoESpec(
        hidden_size=config["hidden_size"],
        size=config["moe_intermediate_size"],
        activation=config["hidden_act"],
        router=router,
        shared=common.mlp(config, size=config["shared_expert_intermediate_size"]),
        shared_gate=True,
    )


def feed_forwards(config: dict[str, Any]) -> list[FeedForwardSpec]:
    def is_sparse(layer: int) -> bool:
        in_step = (layer + 1) % config["decoder_sparse_step"] == 0
        return in_step and config["num_experts"] > 0 and layer not in config["mlp_only_layers"]

    return [
        experts(config, config["norm_topk_prob"]) if is_sparse(layer) else common.mlp(config)
        for layer in range(config["num_hidden_layers"])
    ]


def architecture(config: dict[str, Any]) -> ModelSpec:
    norm = NormSpec(config["rms_norm_eps"])
    attention = common.attention(config, qkv_bias=config["qkv_bias"], output_bias=False)
    blocks = [
        common.block(replace(attention, window=window), feed_forward, norm)
        for window, feed_forward in zip(common.windows(config), feed_forwards(config), strict=True)
    ]
    return common.decoder(config, blocks, norm)


FAMILY = Family(model_type="qwen2_moe", architecture=architecture, names=NAMES, classes=decoder_classes("Qwen2Moe"))
