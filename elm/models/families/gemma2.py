"""Gemma 2: norms on both sides, soft caps, and a window in every other layer."""

from dataclasses import replace
from typing import Any

from elm.layers.architecture import Architecture
from elm.models.families import llama
from elm.models.family import Family, decoder_classes, refuse_unless

NAMES = llama.NAMES | {
    "layers.{layer}.mlp_norm": "model.layers.{layer}.pre_feedforward_layernorm",
    "layers.{layer}.attention_output_norm": "model.layers.{layer}.post_attention_layernorm",
    "layers.{layer}.mlp_output_norm": "model.layers.{layer}.post_feedforward_layernorm",
}


def architecture(config: dict[str, Any]) -> Architecture:
    refuse_unless(config, use_bidirectional_attention=False)
    return replace(
        llama.with_attention_bias(
            config | {"hidden_act": config["hidden_activation"]}, window=config["sliding_window"]
        ),
        norm="rms_plus_one",
        norm_place="both",
        embedding_scale=config["hidden_size"] ** 0.5,
        attention_scale=config["query_pre_attn_scalar"] ** -0.5,
        attention_cap=config["attn_logit_softcapping"],
        logit_cap=config["final_logit_softcapping"],
    )


FAMILY = Family(model_type="gemma2", architecture=architecture, names=NAMES, classes=decoder_classes("Gemma2"))
