"""Granite 4: Mamba2 with attention in a few layers, and a shared MLP with or without experts beside it."""

from dataclasses import replace
from typing import Any

from elm.layers.ffn.mlp import FeedForwardSpec
from elm.layers.ffn.moe import MoESpec, RouterSpec
from elm.layers.mixers.mamba2 import Mamba2Spec, step_limits
from elm.layers.norm import NormSpec
from elm.layers.spec import EmbeddingSpec, ModelSpec
from elm.models import common
from elm.models.common import read_rope
from elm.models.families import granitemoe
from elm.models.family import Family, by_layer_type, generator_classes
from elm.models.rules import Rule, Squeeze

_SHARED = "model.layers.{layer}.shared_mlp"
NAMES = granitemoe.NAMES | {
    "layers.{layer}.mamba": "model.layers.{layer}.mamba",
    "layers.{layer}.mlp.gate_up_proj": f"{_SHARED}.input_linear",
    "layers.{layer}.mlp.down_proj": f"{_SHARED}.output_linear",
    "layers.{layer}.mlp.shared_experts.gate_up_proj": f"{_SHARED}.input_linear",
    "layers.{layer}.mlp.shared_experts.down_proj": f"{_SHARED}.output_linear",
}
RULES = granitemoe.RULES | {"layers.{layer}.mamba.conv1d.weight": Rule((Squeeze(1),))}


def read_mamba(config: dict[str, Any], norm: NormSpec | None, **settings: Any) -> Mamba2Spec:
    """From the `mamba_*` keys, which Falcon-H1 has too."""
    return Mamba2Spec(
        hidden_size=config["hidden_size"],
        heads=config["mamba_n_heads"],
        head_size=config["mamba_d_head"],
        state_size=config["mamba_d_state"],
        groups=config["mamba_n_groups"],
        taps=config["mamba_d_conv"],
        activation=config["hidden_act"],
        norm=replace(norm, groups=config["mamba_n_groups"]) if norm else None,
        input_bias=config["mamba_proj_bias"],
        conv_bias=config["mamba_conv_bias"],
        step_limits=step_limits(config["time_step_limit"]),
        **settings,
    )


def _feed_forward(config: dict[str, Any]) -> FeedForwardSpec:
    shared = common.mlp(config, size=config["shared_intermediate_size"], form="fused")
    if not config["num_local_experts"]:
        return shared
    router = RouterSpec(
        num_experts=config["num_local_experts"],
        top_k=config["num_experts_per_tok"],
        balance_weight=config["router_aux_loss_coef"],
    )
    size, activation = config["intermediate_size"], config["hidden_act"]
    return MoESpec(hidden_size=config["hidden_size"], size=size, activation=activation, router=router, shared=shared)


def architecture(config: dict[str, Any]) -> ModelSpec:
    hidden, norm = config["hidden_size"], NormSpec(config["rms_norm_eps"])
    head_size = config.get("head_dim") or hidden // config["num_attention_heads"]
    rope = read_rope(config, head_size) if config["position_embedding_type"] == "rope" else None
    attention = common.attention(config, rope=rope, scale=config["attention_multiplier"])
    mamba = read_mamba(config, norm, output_bias=config["mamba_proj_bias"])
    blocks = [
        replace(common.block(mixer, _feed_forward(config), norm), residual_scale=config["residual_multiplier"])
        for mixer in by_layer_type(config, full_attention=attention, linear_attention=mamba)
    ]
    spec = common.decoder(config, blocks, norm, scale=1 / config["logits_scaling"])
    return replace(spec, embedding=EmbeddingSpec(scale=config["embedding_multiplier"]))


FAMILY = Family(
    model_type="granitemoehybrid",
    architecture=architecture,
    names=NAMES,
    rules=RULES,
    classes=generator_classes("GraniteMoeHybrid"),
    renames=granitemoe.RENAMES,
    held=granitemoe.HELD,
)
