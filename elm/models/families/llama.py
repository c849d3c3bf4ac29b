"""Llama 1 to 3, and the many models in its shape."""

from dataclasses import replace
from typing import Any

from elm.errors import CheckpointError
from elm.layers.architecture import Architecture, LayerKind
from elm.models.common import read_rope
from elm.models.family import Family, decoder_classes
from elm.models.vision import idefics3, llava

NAMES = {
    "embedding": "model.embed_tokens",
    "layers.{layer}.attention_norm": "model.layers.{layer}.input_layernorm",
    "layers.{layer}.attention": "model.layers.{layer}.self_attn",
    "layers.{layer}.mlp_norm": "model.layers.{layer}.post_attention_layernorm",
    "layers.{layer}.mlp": "model.layers.{layer}.mlp",
    "norm": "model.norm",
    "head": "lm_head",
    "classifier": "score",
}
PLAIN_MLP_NAMES = {"layers.{layer}.mlp.in_proj": "model.layers.{layer}.mlp.up_proj"}


def shape(config: dict[str, Any], *, window: int | None = None, partial_rotary: bool = False) -> Architecture:
    """What Llama's relatives share, with no biases. `window` is for all layers, or `layer_types`' sliding ones."""
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    types = config.get("layer_types") or ["sliding_attention"] * config["num_hidden_layers"]
    if unknown := set(types) - {"sliding_attention", "full_attention"}:
        raise CheckpointError(f"it has layers of the type {min(unknown)}, which elm does not compute.")
    ropes = {kind: read_rope(config, head_size, kind) for kind in types}
    if not partial_rotary and any(rope.size != head_size for rope in ropes.values()):
        raise CheckpointError("it sets partial_rotary_factor, which its family does not have.")
    return Architecture(
        vocab_size=config["vocab_size"],
        hidden_size=config["hidden_size"],
        mlp_size=config["intermediate_size"],
        heads=config["num_attention_heads"],
        kv_heads=config["num_key_value_heads"],
        head_size=head_size,
        layers=tuple(LayerKind(ropes[kind], window if kind == "sliding_attention" else None) for kind in types),
        max_positions=max(config["max_position_embeddings"], *(rope.reach() for rope in ropes.values())),
        norm_eps=config["rms_norm_eps"],
        activation=config["hidden_act"],
        tied_head=config["tie_word_embeddings"],
        init_std=config["initializer_range"],
    )


def with_attention_bias(config: dict[str, Any], *, window: int | None = None) -> Architecture:
    bias = config["attention_bias"]
    return replace(shape(config, window=window), qkv_bias=bias, output_bias=bias)


def architecture(config: dict[str, Any]) -> Architecture:
    return replace(with_attention_bias(config), mlp_bias=config["mlp_bias"])


FAMILY = Family(
    model_type="llama",
    architecture=architecture,
    names=NAMES,
    classes=decoder_classes("Llama"),
    wrappers=(llava.WRAPPER, *idefics3.WRAPPERS),
)
