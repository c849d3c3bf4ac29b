"""Falcon-H1: Mamba2 beside attention in every layer, with a multiplier on almost every product."""

from dataclasses import replace
from typing import Any

from elm.layers.norm import NormSpec
from elm.layers.spec import EmbeddingSpec, ModelSpec
from elm.models import common
from elm.models.families import granitemoehybrid, llama
from elm.models.family import Family, generator_classes
from elm.models.rules import Rule, Squeeze

NAMES = llama.NAMES | {
    "norm": "model.final_layernorm",
    "layers.{layer}.mamba": "model.layers.{layer}.mamba",
    "layers.{layer}.mlp_norm": "model.layers.{layer}.pre_ff_layernorm",
    "layers.{layer}.mlp": "model.layers.{layer}.feed_forward",
}
RULES = {"layers.{layer}.mamba.conv1d.weight": Rule((Squeeze(1),))}


def architecture(config: dict[str, Any]) -> ModelSpec:
    norm = NormSpec(config["rms_norm_eps"])
    attention = common.attention(
        config, input_scale=config["attention_in_multiplier"], output_scale=config["attention_out_multiplier"]
    )
    attention = replace(attention, scale=config["key_multiplier"] * attention.head_size**-0.5)
    mamba = granitemoehybrid.read_mamba(
        config,
        norm if config["mamba_rms_norm"] else None,
        norm_before_gate=config["mamba_norm_before_gate"],
        output_bias=config["projectors_bias"],
        input_scale=config["ssm_in_multiplier"],
        projection_scales=tuple(config["ssm_multipliers"]),
        output_scale=config["ssm_out_multiplier"],
    )
    gate_scale, output_scale = config["mlp_multipliers"]
    mlp = common.mlp(config, bias=config["mlp_bias"], gate_scale=gate_scale, output_scale=output_scale)
    blocks = [replace(common.block(attention, mlp, norm), parallel_mixer=mamba)] * config["num_hidden_layers"]
    spec = common.decoder(config, blocks, norm, scale=config["lm_head_multiplier"])
    return replace(spec, embedding=EmbeddingSpec(scale=config["embedding_multiplier"]))


FAMILY = Family(
    model_type="falcon_h1", architecture=architecture, names=NAMES, rules=RULES, classes=generator_classes("FalconH1")
)
