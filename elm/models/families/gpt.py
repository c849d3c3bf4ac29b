"""GPT-2, GPT-NeoX and gpt-oss."""

from dataclasses import replace

from elm.layers.ffn.moe import ClampedSwiglu
from elm.layers.norm import NormSpec
from elm.layers.spec import EmbeddingSpec, ModelSpec
from elm.models import common
from elm.models.common import Config, in_layers
from elm.models.families import family
from elm.models.family import decoder_classes, refuse_unless
from elm.models.rules import Rule, Split, Stack, Transform, Transpose

_GPT2_BLOCK = {
    "attention_norm": "ln_1",
    "attention.qkv_proj": "attn.c_attn",
    "attention.o_proj": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp.in_proj": "mlp.c_fc",
    "mlp.down_proj": "mlp.c_proj",
}
_GPT2_NAMES = in_layers(_GPT2_BLOCK, "transformer.h") | {
    "embedding": "transformer.wte",
    "position_embedding": "transformer.wpe",
    "norm": "transformer.ln_f",
    "head": "lm_head",
    "classifier": "score",
}
_NEOX_BLOCK = {
    "attention_norm": "input_layernorm",
    "attention.qkv_proj": "attention.query_key_value",
    "attention.o_proj": "attention.dense",
    "mlp_norm": "post_attention_layernorm",
    "mlp.in_proj": "mlp.dense_h_to_4h",
    "mlp.down_proj": "mlp.dense_4h_to_h",
}
_NEOX_NAMES = in_layers(_NEOX_BLOCK, "gpt_neox.layers") | {
    "embedding": "gpt_neox.embed_in",
    "norm": "gpt_neox.final_layer_norm",
    "head": "embed_out",
    "classifier": "score",
}


@family(
    "gpt2",
    decoder_classes("GPT2", "LMHeadModel"),
    _GPT2_NAMES,
    prefix="transformer",
    spare=(r"h\.\d+\.attn\.(masked_)?bias", "multiple_choice_head"),
    dropout=common.dropout("attn_pdrop", "resid_pdrop", embedding="embd_pdrop"),
)
def gpt2(config: Config) -> ModelSpec:
    """GPT-2: learned positions, and matrices stored as [in, out]."""
    refuse_unless(config, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    config = config | {
        "hidden_size": config["n_embd"],
        "num_hidden_layers": config["n_layer"],
        "max_position_embeddings": config["n_positions"],
    }
    scale = None if config["scale_attn_weights"] else 1
    attention = common.multi_head(config["n_embd"], config["n_head"], causal=True, qkv="fused", scale=scale)
    size = config["n_inner"] or 4 * config["n_embd"]
    mlp = common.mlp(config, size=size, activation=config["activation_function"], form="plain", bias=True)
    norm = NormSpec(config["layer_norm_epsilon"], "layer")
    return replace(
        common.decoder(config, attention, mlp, norm, embedding=EmbeddingSpec(first_position=0)), transposed=True
    )


@family(
    "gpt_neox",
    decoder_classes("GPTNeoX"),
    _NEOX_NAMES,
    prefix="gpt_neox",
    aliases={"lm_head": "embed_out"},
    held={r"^embed_out\b": "lm_head"},
    spare=(r"layers\.\d+\.attention\.(masked_)?bias",),
    dropout=common.dropout(
        "attention_dropout", "hidden_dropout", embedding="hidden_dropout", token_classifier="classifier_dropout"
    ),
)
def gpt_neox(config: Config) -> ModelSpec:
    """GPT-NeoX and Pythia: partial RoPE, and attention in parallel with the MLP."""
    config = config | {"num_key_value_heads": config["num_attention_heads"]}
    attention = common.attention_layers(config, bias=config["attention_bias"], partial_rotary=True, qkv="fused_by_head")
    mlp, norm = common.mlp(config, form="plain", bias=True), common.layer_norm(config)
    return common.decoder(config, attention, mlp, norm, parallel_residual=config["use_parallel_residual"])


def _expert_rules(module: str, stored: str, *split: Transform) -> dict[str, Rule]:
    module, stored = "layers.{layer}.mlp." + module, "model.layers.{layer}.mlp.experts." + stored
    return {
        f"{module}.weight": Rule((Stack(), Transpose(), *split), stored),
        f"{module}.bias": Rule((Stack(), *split), f"{stored}_bias"),
    }


_OSS_RULES = {
    **_expert_rules("gate_experts", "gate_up_proj", Split(0, 2, interleaved=True)),
    **_expert_rules("up_experts", "gate_up_proj", Split(1, 2, interleaved=True)),
    **_expert_rules("down_experts", "down_proj"),
}


@family(
    "gpt_oss",
    decoder_classes("GptOss"),
    common.NAMES | common.expert_names("mlp", "router"),
    rules=_OSS_RULES,
    overflows_fp16=True,
)
def gpt_oss(config: Config) -> ModelSpec:
    """gpt-oss: attention sinks, a sliding window in every other layer, and experts with biases."""
    attention = common.attention(config, sinks=True)
    activation = ClampedSwiglu(config["swiglu_alpha"], config["swiglu_limit"])
    moe = common.moe(config, common.router(config, bias=True), activation=activation, bias=True)
    return common.decoder(config, [replace(attention, window=window) for window in common.windows(config)], moe)
