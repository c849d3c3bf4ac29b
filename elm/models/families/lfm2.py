"""LFM2: gated short convolutions, with attention in some layers."""

from typing import Any

from elm.layers.mixers import MixerSpec
from elm.layers.mixers.recurrent import ShortConvSpec
from elm.layers.norm import NormSpec
from elm.layers.spec import ModelSpec
from elm.models import common
from elm.models.families import llama
from elm.models.family import Family, by_layer_type, generator_classes
from elm.models.rules import Rule, Squeeze

NAMES = llama.NAMES | {
    "norm": "model.embedding_norm",
    "layers.{layer}.attention_norm": "model.layers.{layer}.operator_norm",
    "layers.{layer}.attention.q_norm": "model.layers.{layer}.self_attn.q_layernorm",
    "layers.{layer}.attention.k_norm": "model.layers.{layer}.self_attn.k_layernorm",
    "layers.{layer}.attention.o_proj": "model.layers.{layer}.self_attn.out_proj",
    "layers.{layer}.conv": "model.layers.{layer}.conv",
    "layers.{layer}.mlp_norm": "model.layers.{layer}.ffn_norm",
    "layers.{layer}.mlp.gate_proj": "model.layers.{layer}.feed_forward.w1",
    "layers.{layer}.mlp.up_proj": "model.layers.{layer}.feed_forward.w3",
    "layers.{layer}.mlp.down_proj": "model.layers.{layer}.feed_forward.w2",
}
RULES = {"layers.{layer}.conv.conv.weight": Rule((Squeeze(1),))}


def mlp_size(config: dict[str, Any]) -> int:
    size = config["intermediate_size"]
    if not config["block_auto_adjust_ff_dim"]:
        return size
    size = 2 * size // 3
    if (multiplier := config["block_ffn_dim_multiplier"]) is None:
        return size
    return -(-int(multiplier * size) // config["block_multiple_of"]) * config["block_multiple_of"]


def mixers(config: dict[str, Any]) -> list[MixerSpec]:
    attention = common.attention(config, qk_norm=NormSpec(config["norm_eps"]))
    conv = ShortConvSpec(hidden_size=config["hidden_size"], taps=config["conv_L_cache"], bias=config["conv_bias"])
    return by_layer_type(config, full_attention=attention, conv=conv)


def architecture(config: dict[str, Any]) -> ModelSpec:
    norm, mlp = NormSpec(config["norm_eps"]), common.mlp(config, size=mlp_size(config), activation="silu")
    return common.decoder(config, [common.block(mixer, mlp, norm) for mixer in mixers(config)], norm)


FAMILY = Family(
    model_type="lfm2", architecture=architecture, names=NAMES, rules=RULES, classes=generator_classes("Lfm2")
)
