"""Specs from the keys of `config.json` that most decoders share with Llama."""

from collections.abc import Sequence
from typing import Any

from elm.errors import CheckpointError
from elm.layers.attention import AttentionSpec
from elm.layers.block import BlockSpec, Norms
from elm.layers.mixer import MixerSpec
from elm.layers.mlp import FeedForwardSpec, MlpSpec
from elm.layers.norm import NormSpec
from elm.layers.spec import HeadSpec, ModelSpec
from elm.models.family import by_layer_type
from elm.models.rope_config import read_rope


def attention(config: dict[str, Any], *, partial_rotary: bool = False, **settings: Any) -> AttentionSpec:
    """`attention_bias` is for all four projections. `settings` go before what the config says."""
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    if "rope" not in settings:
        settings["rope"] = read_rope(config, head_size)
        if not partial_rotary and settings["rope"].size != head_size:
            raise CheckpointError("it sets partial_rotary_factor, which its family does not have.")
    bias = config.get("attention_bias", False)
    return AttentionSpec(
        hidden_size=config["hidden_size"],
        heads=config["num_attention_heads"],
        kv_heads=config["num_key_value_heads"],
        head_size=head_size,
        **{"qkv_bias": bias, "output_bias": bias} | settings,
    )


def windows(config: dict[str, Any]) -> list[int | None]:
    return by_layer_type(config, full_attention=None, sliding_attention=config["sliding_window"])


def mlp(config: dict[str, Any], **settings: Any) -> MlpSpec:
    settings = {"size": config.get("intermediate_size"), "activation": config.get("hidden_act")} | settings
    return MlpSpec(hidden_size=config["hidden_size"], **settings)


def block(mixer: MixerSpec, feed_forward: FeedForwardSpec, norm: NormSpec) -> BlockSpec:
    """With a norm before each part."""
    return BlockSpec(mixer=mixer, mixer_norms=Norms(norm), feed_forward=feed_forward, feed_forward_norms=Norms(norm))


def decoder(config: dict[str, Any], blocks: Sequence[BlockSpec], norm: NormSpec, **head: Any) -> ModelSpec:
    """The table, last norm and head around other blocks."""
    reaches = [each.rope.reach() for each in blocks if each.rope]
    return ModelSpec(
        vocab_size=config["vocab_size"],
        hidden_size=config["hidden_size"],
        max_positions=max([config["max_position_embeddings"], *reaches]),
        init_std=config["initializer_range"],
        blocks=tuple(blocks),
        norm=norm,
        head=HeadSpec(tied=config["tie_word_embeddings"], **head),
    )
