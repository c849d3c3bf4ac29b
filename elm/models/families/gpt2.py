"""GPT-2: learned positions, and matrices stored as [in, out]."""

from typing import Any

from elm.layers.architecture import Architecture, LayerKind
from elm.models.family import Family, decoder_classes, refuse_unless

NAMES = {
    "embedding": "transformer.wte",
    "position_embedding": "transformer.wpe",
    "norm": "transformer.ln_f",
    "head": "lm_head",
    "classifier": "score",
    "layers.{layer}.attention_norm": "transformer.h.{layer}.ln_1",
    "layers.{layer}.attention.qkv_proj": "transformer.h.{layer}.attn.c_attn",
    "layers.{layer}.attention.o_proj": "transformer.h.{layer}.attn.c_proj",
    "layers.{layer}.mlp_norm": "transformer.h.{layer}.ln_2",
    "layers.{layer}.mlp.in_proj": "transformer.h.{layer}.mlp.c_fc",
    "layers.{layer}.mlp.down_proj": "transformer.h.{layer}.mlp.c_proj",
}


def architecture(config: dict[str, Any]) -> Architecture:
    refuse_unless(config, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    return Architecture(
        vocab_size=config["vocab_size"],
        hidden_size=config["n_embd"],
        mlp_size=config["n_inner"] or 4 * config["n_embd"],
        heads=config["n_head"],
        kv_heads=config["n_head"],
        head_size=config["n_embd"] // config["n_head"],
        layers=(LayerKind(),) * config["n_layer"],
        max_positions=config["n_positions"],
        norm_eps=config["layer_norm_epsilon"],
        activation=config["activation_function"],
        tied_head=config["tie_word_embeddings"],
        init_std=config["initializer_range"],
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        norm="layer",
        mlp="plain",
        qkv="fused",
        transposed=True,
        attention_scale=None if config["scale_attn_weights"] else 1,
        first_position=0,
    )


FAMILY = Family(
    model_type="gpt2",
    architecture=architecture,
    names=NAMES,
    classes=decoder_classes("GPT2", "LMHeadModel"),
    prefix="transformer",
    spare=(r"h\.\d+\.attn\.(masked_)?bias", "multiple_choice_head"),
    dropout={
        "embedding": "embd_pdrop",
        "attention": "attn_pdrop",
        **dict.fromkeys(("mixer_output", "feed_forward_output"), "resid_pdrop"),
    },
)
