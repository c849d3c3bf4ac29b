"""IBM's Granite models."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from elm.layers.ffn.mlp import FeedForwardSpec
from elm.layers.mixers import MixerSpec
from elm.layers.mixers.attention import AttentionSpec
from elm.layers.mixers.mamba2 import Mamba2Spec, step_limits
from elm.layers.norm import NormSpec
from elm.layers.spec import EmbeddingSpec, HeadSpec, ModelSpec
from elm.models import common
from elm.models.common import Config, in_layers, within
from elm.models.families import family
from elm.models.family import by_layer_type, decoder_classes, generator_classes
from elm.models.rules import Rule, Split, Stack

_MOE = "model.layers.{layer}.block_sparse_moe"
_MOE_NAMES = common.NAMES | common.expert_names("block_sparse_moe", "router.layer")
_MOE_RULES = {
    "layers.{layer}.mlp.gate_experts.weight": Rule((Stack(), Split(0, 2)), f"{_MOE}.input_linear.weight"),
    "layers.{layer}.mlp.up_experts.weight": Rule((Stack(), Split(1, 2)), f"{_MOE}.input_linear.weight"),
    "layers.{layer}.mlp.down_experts.weight": Rule((Stack(),), f"{_MOE}.output_linear.weight"),
}
_MOE_RENAMES = {
    r"\.experts\.gate_up_proj$": ".input_linear.weight",
    r"\.experts\.down_proj$": ".output_linear.weight",
    r"\.router\.weight$": ".router.layer.weight",
}
_SHARED = {"gate_up_proj": "input_linear", "down_proj": "output_linear"}
_HYBRID_NAMES = _MOE_NAMES | in_layers(
    {"mamba": "mamba"} | within("mlp", "shared_mlp", _SHARED) | within("mlp.shared_experts", "shared_mlp", _SHARED)
)
_moe_family = partial(family, renames=_MOE_RENAMES, held={r"\.router\.layer\b": ".router"})


@family("granite", decoder_classes("Granite"))
def granite(config: Config) -> ModelSpec:
    """Granite: Llama with four multipliers."""
    return _decoder(config, _attention_layers(config), common.mlp(config, bias=config["mlp_bias"]))


@_moe_family("granitemoe", generator_classes("GraniteMoe"), _MOE_NAMES, rules=_MOE_RULES)
def granitemoe(config: Config) -> ModelSpec:
    """Granite's mixtures of experts, which store all of a layer's experts in two tensors."""
    return _decoder(config, _attention_layers(config), common.moe(config, common.router(config)))


@_moe_family(
    "granitemoehybrid", generator_classes("GraniteMoeHybrid"), _HYBRID_NAMES, rules=_MOE_RULES | common.MAMBA_RULES
)
def granitemoehybrid(config: Config) -> ModelSpec:
    """Granite 4: Mamba2 with attention in a few layers, and a shared MLP with or without experts beside it."""
    rope = common.read_rope(config, common.head_size(config)) if config["position_embedding_type"] == "rope" else None
    attention = common.attention(config, rope=rope, scale=config["attention_multiplier"])
    recurrent = mamba(config, common.rms_norm(config), output_bias=config["mamba_proj_bias"])
    shared = common.mlp(config, size=config["shared_intermediate_size"], form="fused")
    feed_forward = common.moe(config, common.router(config), shared=shared) if config["num_local_experts"] else shared
    return _decoder(config, by_layer_type(config, full_attention=attention, linear_attention=recurrent), feed_forward)


def mamba(config: Config, norm: NormSpec | None, **settings: Any) -> Mamba2Spec:
    """Read the `mamba_*` keys, which Falcon-H1 has too."""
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


def _attention_layers(config: Config) -> list[AttentionSpec]:
    return common.attention_layers(config, bias=config["attention_bias"], scale=config["attention_multiplier"])


def _decoder(config: Config, mixers: Sequence[MixerSpec], feed_forward: FeedForwardSpec) -> ModelSpec:
    embedding, head = EmbeddingSpec(scale=config["embedding_multiplier"]), HeadSpec(scale=1 / config["logits_scaling"])
    scale = config["residual_multiplier"]
    return common.decoder(config, mixers, feed_forward, embedding=embedding, head=head, residual_scale=scale)
