"""Specs from the keys of `config.json` that most decoders share with Llama."""

import math
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from elm.errors import CheckpointError
from elm.layers.block import BlockSpec, Norms
from elm.layers.ffn.mlp import FeedForwardSpec, MlpSpec
from elm.layers.mixers import MixerSpec
from elm.layers.mixers.attention import AttentionSpec
from elm.layers.norm import NormSpec
from elm.layers.spec import HeadSpec, ModelSpec
from elm.models.family import by_layer_type
from elm.ops.rope import DynamicRope, LinearRope, Llama3Rope, LongRope, ProportionalRope, Rope, YarnRope

KINDS: dict[str, type[Rope]] = {
    "default": Rope,
    "linear": LinearRope,
    "dynamic": DynamicRope,
    "llama3": Llama3Rope,
    "yarn": YarnRope,
    "longrope": LongRope,
    "proportional": ProportionalRope,
}


def read_rope(config: dict[str, Any], head_size: int, layer_type: str | None = None) -> Rope:
    """transformers has by now moved `rope_theta` and `rope_scaling` into `rope_parameters`."""
    parameters = config["rope_parameters"].get(layer_type, config["rope_parameters"])
    given = {key: value for key, value in parameters.items() if value is not None}
    name, positions = given["rope_type"], config["max_position_embeddings"]
    if name not in KINDS:
        raise CheckpointError(f"its rope scaling {name!r} is not one of {', '.join(KINDS)}.")
    if unknown := sorted(given.keys() & {"short_mscale", "long_mscale", "mrope_section", "alpha"}):
        raise CheckpointError(f"its rope scaling sets {unknown[0]}, which elm does not compute.")
    if texts := sorted(key for key, value in given.items() if isinstance(value, str) and not key.endswith("type")):
        raise CheckpointError(f"its {texts[0]} is the text {given[texts[0]]!r}, and must be a number.")
    original = config.get("original_max_position_embeddings") or given.get("original_max_position_embeddings")
    settings = {"beta_fast": 32, "beta_slow": 1, "truncate": True} | given
    settings |= {
        "size": int(head_size * given.get("partial_rotary_factor", 1)),
        "theta": given["rope_theta"],
        "original_max_position_embeddings": positions if name == "dynamic" else original or positions,
    }
    if name == "proportional":
        settings = {"factor": 1} | settings | {"size": head_size, "proportion": given.get("partial_rotary_factor", 1)}
    if name in ("yarn", "longrope"):
        settings.setdefault("factor", positions / settings["original_max_position_embeddings"])
        settings.setdefault("attention_factor", _attention_factor(name, settings))
    values = (settings[field.name] for field in fields(KINDS[name]) if not field.kw_only)
    rope = KINDS[name](*(tuple(value) if isinstance(value, list) else value for value in values))  # type: ignore[arg-type]
    if isinstance(rope, LongRope) and {len(rope.short_factor), len(rope.long_factor)} != {rope.size // 2}:
        raise CheckpointError(f"its short_factor and long_factor must have {rope.size // 2} numbers each.")
    return rope


def without_sections(config: dict[str, Any], default: tuple[int, ...]) -> tuple[dict[str, Any], tuple[int, ...]]:
    """For positions on several axes: the config as if there were one, and how many frequencies each axis turns."""
    parameters = dict(config["rope_parameters"])
    sections = parameters.pop("mrope_section", default)
    return config | {"rope_parameters": parameters}, tuple(sections)


def axes_in_turn(sections: tuple[int, ...], count: int) -> tuple[int, ...]:
    """Time, height and width take the frequencies in turn, and time takes all that are left."""
    return tuple(at % 3 if at < 3 * sections[at % 3] else 0 for at in range(count))


def _attention_factor(name: str, settings: dict[str, Any]) -> float:
    stretch = math.log(max(settings["factor"], 1))
    if name == "longrope":
        return math.sqrt(1 + stretch / math.log(settings["original_max_position_embeddings"]))
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return (1 + 0.1 * settings["mscale"] * stretch) / (1 + 0.1 * settings["mscale_all_dim"] * stretch)
    return 1 + 0.1 * stretch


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
