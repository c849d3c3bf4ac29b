"""Qwen3.5's text models: three layers of gated DeltaNet to one of gated attention."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from elm.layers.ffn.mlp import FeedForwardSpec
from elm.layers.mixers.delta_net import DeltaNetSpec
from elm.layers.norm import NormSpec
from elm.layers.spec import ModelSpec
from elm.models import common
from elm.models.common import axes_in_turn, read_rope, without_sections
from elm.models.families import llama
from elm.models.family import Family, by_layer_type
from elm.models.rules import Rule, Squeeze
from elm.models.vision import qwen
from elm.models.wrapper import Wrapper, wrapper_classes
from elm.ops.rope import Rope

NAMES = llama.NAMES | {"layers.{layer}.linear_attention": "model.layers.{layer}.linear_attn"}
RULES = {"layers.{layer}.linear_attention.conv1d.weight": Rule((Squeeze(1),))}


def multi_axis_rope(config: dict[str, Any]) -> Rope:
    config, sections = without_sections(config, (11, 11, 10))
    rope = read_rope(config, config["head_dim"])
    return replace(rope, axes=axes_in_turn(sections, rope.size // 2))


def hybrid(
    config: dict[str, Any], rope: Rope, feed_forwards: Sequence[FeedForwardSpec], fused: bool = False
) -> ModelSpec:
    norm = NormSpec(config["rms_norm_eps"], "rms_plus_one")
    attention = common.attention(config, rope=rope, output_gate="beside_queries", qk_norm=norm)
    delta_net = DeltaNetSpec(
        hidden_size=config["hidden_size"],
        key_heads=config["linear_num_key_heads"],
        value_heads=config["linear_num_value_heads"],
        key_size=config["linear_key_head_dim"],
        value_size=config["linear_value_head_dim"],
        taps=config["linear_conv_kernel_dim"],
        activation=config["hidden_act"],
        norm=NormSpec(config["rms_norm_eps"]),
        fused=fused,
    )
    mixers = by_layer_type(config, full_attention=attention, linear_attention=delta_net)
    return common.decoder(
        config, [common.block(*parts, norm) for parts in zip(mixers, feed_forwards, strict=True)], norm
    )


def architecture(config: dict[str, Any]) -> ModelSpec:
    return hybrid(config, multi_axis_rope(config), [common.mlp(config)] * config["num_hidden_layers"])


WRAPPER = Wrapper(
    model_type="qwen3_5",
    text_type="qwen3_5_text",
    classes=wrapper_classes("Qwen3_5", classifier=True),
    towers=("visual",),
    vision=qwen.without_taps,
)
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
    spare=("visual",),
    carried=("mtp",),
    wrappers=(WRAPPER,),
)
