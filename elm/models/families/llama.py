"""Llama 1 to 3, and the many models in its shape."""

from typing import Any

from elm.layers.architecture import Architecture, LayerKind
from elm.models.family import Family, register_family
from elm.models.rope_config import read_rope

NAMES = {
    "embedding": "model.embed_tokens",
    "layers.{layer}.attention_norm": "model.layers.{layer}.input_layernorm",
    "layers.{layer}.attention": "model.layers.{layer}.self_attn",
    "layers.{layer}.mlp_norm": "model.layers.{layer}.post_attention_layernorm",
    "layers.{layer}.mlp": "model.layers.{layer}.mlp",
    "norm": "model.norm",
    "head": "lm_head",
}


def architecture(config: dict[str, Any]) -> Architecture:
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    return Architecture(
        vocab_size=config["vocab_size"],
        hidden_size=config["hidden_size"],
        mlp_size=config["intermediate_size"],
        heads=config["num_attention_heads"],
        kv_heads=config["num_key_value_heads"],
        head_size=head_size,
        layers=(LayerKind(read_rope(config, head_size)),) * config["num_hidden_layers"],
        max_positions=config["max_position_embeddings"],
        norm_eps=config["rms_norm_eps"],
        activation=config["hidden_act"],
        tied_head=config["tie_word_embeddings"],
        init_std=config["initializer_range"],
        qkv_bias=config["attention_bias"],
        output_bias=config["attention_bias"],
        mlp_bias=config["mlp_bias"],
    )


register_family(Family(model_type="llama", architecture=architecture, names=NAMES))
