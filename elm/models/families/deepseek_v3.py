"""DeepSeek-V3 and R1: latent attention, and after some dense layers a shared expert beside experts in groups."""

import math
from dataclasses import replace
from typing import Any

from elm.layers.ffn.mlp import FeedForwardSpec
from elm.layers.ffn.moe import MoESpec, RouterSpec
from elm.layers.mixers import MixerSpec
from elm.layers.mixers.latent_attention import LatentAttentionSpec
from elm.layers.norm import NormSpec
from elm.layers.spec import ModelSpec
from elm.models import common
from elm.models.common import read_rope
from elm.models.families import qwen3_moe
from elm.models.family import Family, decoder_classes, refuse_unless

NAMES = qwen3_moe.NAMES | {
    "layers.{layer}.mlp.router.selection_bias": "model.layers.{layer}.mlp.gate.e_score_correction_bias"
}


def latent_attention(config: dict[str, Any], *, rotary: bool = True) -> LatentAttentionSpec:
    refuse_unless(config, num_key_value_heads=config["num_attention_heads"])
    scale = (config["qk_nope_head_dim"] + config["qk_rope_head_dim"]) ** -0.5
    if rotary and (rope := config["rope_parameters"])["rope_type"] != "default" and rope.get("mscale_all_dim"):
        scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))) ** 2
    return LatentAttentionSpec(
        hidden_size=config["hidden_size"],
        heads=config["num_attention_heads"],
        q_rank=config["q_lora_rank"],
        kv_rank=config["kv_lora_rank"],
        nope_size=config["qk_nope_head_dim"],
        rope_size=config["qk_rope_head_dim"],
        value_size=config["v_head_dim"],
        scale=scale,
        rope=read_rope(config, config["qk_rope_head_dim"]) if rotary else None,
        interleaved=bool(config.get("rope_interleave", True)),
        # transformers gives the latents' norms this epsilon, whatever the config says.
        norm=NormSpec(1e-6),
        bias=config["attention_bias"],
    )


def router(config: dict[str, Any], **settings: Any) -> RouterSpec:
    settings.setdefault("scoring", "sigmoid")
    settings.setdefault("selection_bias", True)
    refuse_unless(config, scoring_func=settings["scoring"])
    if settings["selection_bias"]:
        refuse_unless(config, topk_method="noaux_tc")
    return RouterSpec(
        num_experts=config["n_routed_experts"],
        top_k=config["num_experts_per_tok"],
        normalized=bool(config["norm_topk_prob"]),
        scale=config["routed_scaling_factor"],
        groups=config["n_group"] or 1,
        top_groups=config["topk_group"] or 1,
        **settings,
    )


def feed_forwards(config: dict[str, Any], routing: RouterSpec, bias: bool = False) -> list[FeedForwardSpec]:
    """Each layer's, by `mlp_layer_types` or else `first_k_dense_replace`. `bias` is not for the routed experts."""
    refuse_unless(config, moe_layer_freq=1)
    mlp, size, shared = common.mlp(config, bias=bias), config["moe_intermediate_size"], config["n_shared_experts"]
    moe = MoESpec(
        hidden_size=config["hidden_size"],
        size=size,
        activation=config["hidden_act"],
        router=routing,
        shared=replace(mlp, size=shared * size) if shared else None,
    )
    if kinds := config.get("mlp_layer_types"):
        return [moe if kind == "sparse" else mlp for kind in kinds]
    return [mlp if layer < config["first_k_dense_replace"] else moe for layer in range(config["num_hidden_layers"])]


def decoder(config: dict[str, Any], mixer: MixerSpec, routing: RouterSpec, bias: bool = False) -> ModelSpec:
    norm = NormSpec(config["rms_norm_eps"])
    return common.decoder(
        config, [common.block(mixer, each, norm) for each in feed_forwards(config, routing, bias)], norm
    )


def architecture(config: dict[str, Any]) -> ModelSpec:
    return decoder(config, latent_attention(config), router(config))


FAMILY = Family(
    model_type="deepseek_v3",
    architecture=architecture,
    names=NAMES,
    classes=decoder_classes("DeepseekV3"),
    # The published checkpoints keep their multi-token head as one more layer.
    carried=(r"layers\.61",),
)
