"""GPT-NeoX and Pythia: partial rotary, and attention beside the MLP."""

from dataclasses import replace
from typing import Any

from elm.layers.architecture import Architecture
from elm.models.families import llama
from elm.models.family import Family, decoder_classes

NAMES = {
    "embedding": "gpt_neox.embed_in",
    "norm": "gpt_neox.final_layer_norm",
    "head": "embed_out",
    "classifier": "score",
    "layers.{layer}.attention_norm": "gpt_neox.layers.{layer}.input_layernorm",
    "layers.{layer}.attention.qkv_proj": "gpt_neox.layers.{layer}.attention.query_key_value",
    "layers.{layer}.attention.o_proj": "gpt_neox.layers.{layer}.attention.dense",
    "layers.{layer}.mlp_norm": "gpt_neox.layers.{layer}.post_attention_layernorm",
    "layers.{layer}.mlp.in_proj": "gpt_neox.layers.{layer}.mlp.dense_h_to_4h",
    "layers.{layer}.mlp.down_proj": "gpt_neox.layers.{layer}.mlp.dense_4h_to_h",
}


def architecture(config: dict[str, Any]) -> Architecture:
    renamed = {"num_key_value_heads": config["num_attention_heads"], "rms_norm_eps": config["layer_norm_eps"]}
    return replace(
        llama.shape(config | renamed, partial_rotary=True),
        qkv_bias=config["attention_bias"],
        output_bias=config["attention_bias"],
        mlp_bias=True,
        norm="layer",
        mlp="plain",
        qkv="fused_by_head",
        parallel_residual=config["use_parallel_residual"],
    )


FAMILY = Family(
    model_type="gpt_neox",
    architecture=architecture,
    names=NAMES,
    classes=decoder_classes("GPTNeoX"),
    prefix="gpt_neox",
    aliases={"lm_head": "embed_out"},
    held={r"^embed_out\b": "lm_head"},
    spare=(r"layers\.\d+\.attention\.(masked_)?bias",),
    dropout={
        "attention": "attention_dropout",
        "token_classifier": "classifier_dropout",
        **dict.fromkeys(("embedding", "mixer_output", "feed_forward_output"), "hidden_dropout"),
    },
)
