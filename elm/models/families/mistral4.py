"""Mistral Small 4: latent attention whose queries grow with the position, and a softmax router."""

from dataclasses import replace
from typing import Any

from elm.layers.spec import ModelSpec
from elm.models.families import deepseek_v3, ministral3, mistral, qwen3_moe
from elm.models.family import Family, decoder_classes
from elm.models.rules import fused_experts


def architecture(config: dict[str, Any]) -> ModelSpec:
    # The factor only says which share of a whole head the rotated part is.
    rope = config["rope_parameters"] | {"partial_rotary_factor": 1}
    attention = deepseek_v3.latent_attention(config | {"rope_parameters": rope})
    router = deepseek_v3.router(config, scoring="softmax", selection_bias=False)
    return deepseek_v3.decoder(config, replace(attention, query_scale=ministral3.query_scale(config)), router)


FAMILY = Family(
    model_type="mistral4",
    architecture=architecture,
    names=qwen3_moe.NAMES,
    rules=fused_experts("layers.{layer}.mlp", "model.layers.{layer}.mlp.experts"),
    classes=decoder_classes("Mistral4"),
    wrappers=(mistral.WRAPPER,),
)
