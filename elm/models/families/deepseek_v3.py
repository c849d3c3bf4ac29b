"""DeepSeek-V3 and R1: latent attention, and after some dense layers a shared expert beside experts in groups."""

import math
from dataclasses import replace
from typing import Any

from elm.layers.latent_attention import LatentAttentionSpec
from elm.layers.moe import MoESpec
from elm.layers.norm import NormSpec
from elm.layers.router import RouterSpec
from elm.layers.spec import ModelSpec
from elm.models.families import llama, qwen3_moe
from elm.models.family import Family, decoder_classes, refuse_unless
from elm.models.rope_config import read_rope

NAMES = qwen3_moe.NAMES | {
    "layers.{layer}.mlp.router.selection_bias": "model.layers.{layer}.mlp.gate.e_score_correction_bias"
}


def latent_attention(config: dict[str, Any]) -> LatentAttentionSpec:
    rope, scale = config["rope_parameters"], (config["qk_nope_head_dim"] + config["qk_rope_head_dim"]) ** -0.5
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):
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
        rope=read_rope(config, config["qk_rope_head_dim"]),
        interleaved=bool(config["rope_interleave"]),
        # transformers gives the latents' norms this epsilon, whatever the config says.
        norm=NormSpec(1e-6),
        bias=config["attention_bias"],
    )


def architecture(config: dict[str, Any]) -> ModelSpec:
    refuse_unless(config, num_key_value_heads=config["num_attention_heads"], moe_layer_freq=1)
    refuse_unless(config, scoring_func="sigmoid", topk_method="noaux_tc")
    router = RouterSpec(
        num_experts=config["n_routed_experts"],
        top_k=config["num_experts_per_tok"],
        scoring="sigmoid",
        normalized=bool(config["norm_topk_prob"]),
        scale=config["routed_scaling_factor"],
        selection_bias=True,
        groups=config["n_group"] or 1,
        top_groups=config["topk_group"] or 1,
    )
    mlp, size, shared = llama.mlp(config), config["moe_intermediate_size"], config["n_shared_experts"]
    moe = MoESpec(
        hidden_size=config["hidden_size"],
        size=size,
        activation=config["hidden_act"],
        router=router,
        shared=replace(mlp, size=shared * size) if shared else None,
    )
    attention, norm = latent_attention(config), NormSpec(config["rms_norm_eps"])
    blocks = [
        llama.block(attention, mlp if layer < config["first_k_dense_replace"] else moe, norm)
        for layer in range(config["num_hidden_layers"])
    ]
    return llama.decoder(config, blocks, norm)


FAMILY = Family(
    model_type="deepseek_v3",
    architecture=architecture,
    names=NAMES,
    classes=decoder_classes("DeepseekV3"),
    # The published checkpoints keep their multi-token head as one more layer.
    spare=(r"layers\.61",),
)
