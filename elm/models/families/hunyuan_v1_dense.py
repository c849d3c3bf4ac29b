"""Hunyuan's dense models: queries and keys are normalised after a rope with a raised base."""

from typing import Any

from elm.layers.norm import NormSpec
from elm.layers.spec import ModelSpec
from elm.models import common
from elm.models.families import llama, require
from elm.models.family import Family, decoder_classes, refuse_unless

NAMES = llama.NAMES | {
    "layers.{layer}.attention.q_norm": "model.layers.{layer}.self_attn.query_layernorm",
    "layers.{layer}.attention.k_norm": "model.layers.{layer}.self_attn.key_layernorm",
}


def architecture(config: dict[str, Any]) -> ModelSpec:
    refuse_unless(config, use_qk_norm=True)
    norm, rope = NormSpec(config["rms_norm_eps"]), config["rope_parameters"]
    if rope["rope_type"] == "dynamic" and rope.get("alpha"):
        require(config, "head_dim")
        # With `alpha`, nothing about it is dynamic.
        theta = rope["rope_theta"] * rope["alpha"] ** (config["head_dim"] / (config["head_dim"] - 2))
        config = config | {"rope_parameters": {"rope_type": "default", "rope_theta": theta}}
    block = common.block(common.attention(config, qk_norm=norm, qk_norm_after_rope=True), common.mlp(config), norm)
    return common.decoder(config, [block] * config["num_hidden_layers"], norm)


FAMILY = Family(
    model_type="hunyuan_v1_dense", architecture=architecture, names=NAMES, classes=decoder_classes("HunYuanDenseV1")
)
