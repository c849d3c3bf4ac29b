"""Qwen3.5's text models: three layers of gated DeltaNet to one of gated attention."""

from dataclasses import replace
from typing import Any

from elm.layers.attention import AttentionSpec
from elm.layers.delta_net import DeltaNetSpec
from elm.layers.norm import NormSpec
from elm.layers.spec import ModelSpec
from elm.models.families import llama
from elm.models.family import Family, by_layer_type
from elm.models.rope_config import read_rope
from elm.models.rules import Rule, Squeeze

NAMES = llama.NAMES | {"layers.{layer}.linear_attention": "model.layers.{layer}.linear_attn"}
RULES = {"layers.{layer}.linear_attention.conv1d.weight": Rule((Squeeze(1),))}


def architecture(config: dict[str, Any]) -> ModelSpec:
    norm = NormSpec(config["rms_norm_eps"], "rms_plus_one")
    parameters = dict(config["rope_parameters"])
    sections = parameters.pop("mrope_section", (11, 11, 10))
    rope = read_rope(config | {"rope_parameters": parameters}, config["head_dim"])
    # Time, height and width take the frequencies in turn, and time takes all that are left.
    axes = tuple(at % 3 if at < 3 * sections[at % 3] else 0 for at in range(rope.size // 2))
    attention = AttentionSpec(
        hidden_size=config["hidden_size"],
        heads=config["num_attention_heads"],
        kv_heads=config["num_key_value_heads"],
        head_size=config["head_dim"],
        rope=replace(rope, axes=axes),
        qkv_bias=config["attention_bias"],
        output_bias=config["attention_bias"],
        output_gate=True,
        qk_norm=norm,
    )
    delta_net = DeltaNetSpec(
        hidden_size=config["hidden_size"],
        key_heads=config["linear_num_key_heads"],
        value_heads=config["linear_num_value_heads"],
        key_size=config["linear_key_head_dim"],
        value_size=config["linear_value_head_dim"],
        taps=config["linear_conv_kernel_dim"],
        activation=config["hidden_act"],
        norm=NormSpec(config["rms_norm_eps"]),
    )
    mixers = by_layer_type(config, full_attention=attention, linear_attention=delta_net)
    return llama.decoder(config, [llama.block(mixer, llama.mlp(config), norm) for mixer in mixers], norm)


FAMILY = Family(
    model_type="qwen3_5_text",
    architecture=architecture,
    names=NAMES,
    rules=RULES,
    classes={
        "causal-lm": "Qwen3_5ForCausalLM",
        "embedding": "Qwen3_5TextModel",
        "sequence-classification": "Qwen3_5TextForSequenceClassification",
    },
    other_prefixes=("model.language_model",),
    spare=("mtp",),
)
