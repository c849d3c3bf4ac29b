"""DeepSeek's models, and their latent attention and experts, which other families use too."""

import math
from dataclasses import replace
from typing import Any

from elm.layers.ffn.mlp import FeedForwardSpec
from elm.layers.ffn.moe import RouterSpec
from elm.layers.mixers.latent_attention import LatentAttentionSpec
from elm.layers.norm import NormSpec
from elm.layers.spec import ModelSpec
from elm.models import common
from elm.models.common import Config, in_layers
from elm.models.families import family, require
from elm.models.family import decoder_classes, refuse_unless

NAMES = common.MOE_NAMES | in_layers({"mlp.router.selection_bias": "mlp.gate.e_score_correction_bias"})


@family("deepseek_v2", decoder_classes("DeepseekV2"), common.MOE_NAMES)
def deepseek_v2(config: Config) -> ModelSpec:
    """DeepSeek-V2 and its Lite and Coder models: latent attention, and a softmax router that may limit the groups."""
    require(config, "num_experts_per_tok")
    # transformers never normalizes the routing weights, whatever the config says.
    refuse_unless(config, norm_topk_prob=False)
    if config["topk_method"] != "group_limited_greedy":
        refuse_unless(config, topk_method="greedy")
        config = config | {"n_group": 1, "topk_group": 1}
    routing = router(config, scoring="softmax", selection_bias=False, group_scorers=1)
    return common.decoder(config, latent_attention(config), feed_forwards(config, routing, config["mlp_bias"]))


# The published checkpoints keep their multi-token prediction head as one more layer.
@family("deepseek_v3", decoder_classes("DeepseekV3"), NAMES, carried=(r"layers\.61",))
def deepseek_v3(config: Config) -> ModelSpec:
    """DeepSeek-V3 and R1: latent attention, and after some dense layers a shared expert beside experts in groups."""
    return common.decoder(config, latent_attention(config), feed_forwards(config, router(config)))


def latent_attention(config: Config, *, rotary: bool = True) -> LatentAttentionSpec:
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
        rope=common.read_rope(config, config["qk_rope_head_dim"]) if rotary else None,
        interleaved=bool(config.get("rope_interleave", True)),
        # transformers gives the latents' norms this epsilon, whatever the config says.
        norm=NormSpec(1e-6),
        bias=config["attention_bias"],
    )


def router(config: Config, **settings: Any) -> RouterSpec:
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


def feed_forwards(config: Config, routing: RouterSpec, bias: bool = False) -> list[FeedForwardSpec]:
    """Choose each layer's MLP or experts, by `mlp_layer_types` or else `first_k_dense_replace`."""
    refuse_unless(config, moe_layer_freq=1)
    mlp, size, shared = common.mlp(config, bias=bias), config["moe_intermediate_size"], config["n_shared_experts"]
    moe = common.moe(config, routing, size=size, shared=replace(mlp, size=shared * size) if shared else None)
    if kinds := config.get("mlp_layer_types"):
        return [moe if kind == "sparse" else mlp for kind in kinds]
    return [mlp if layer < config["first_k_dense_replace"] else moe for layer in range(config["num_hidden_layers"])]
