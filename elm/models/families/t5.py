"""T5 and Flan-T5."""

from typing import Any

from elm.layers.architecture import Architecture, EncoderSettings, LayerKind
from elm.models.family import Family

# Distances have no limit. This one bounds the score matrices, where the tokenizers say 512.
MAX_POSITIONS = 4096


def _names(half: str, attentions: dict[str, str]) -> dict[str, str]:
    own, block = half + ".layers.{layer}", half + ".block.{layer}.layer"
    names = {
        f"{half}.distance_bias": f"{half}.block.0.layer.0.SelfAttention.relative_attention_bias",
        f"{half}.norm": f"{half}.final_layer_norm",
    }
    for at, (attention, theirs) in enumerate(attentions.items()):
        names[f"{own}.{attention.partition('_')[0]}_norm"] = f"{block}.{at}.layer_norm"
        names |= {f"{own}.{attention}.{letter}_proj": f"{block}.{at}.{theirs}.{letter}" for letter in "qkvo"}
    last = f"{block}.{len(attentions)}"
    mlp = {"gate_proj": "wi_0", "up_proj": "wi_1", "in_proj": "wi", "down_proj": "wo"}
    names |= {f"{own}.mlp.{ours}": f"{last}.DenseReluDense.{theirs}" for ours, theirs in mlp.items()}
    return names | {f"{own}.mlp_norm": f"{last}.layer_norm"}


NAMES = {
    "embedding": "shared",
    "head": "lm_head",
    **_names("encoder", {"attention": "SelfAttention"}),
    **_names("decoder", {"attention": "SelfAttention", "cross_attention": "EncDecAttention"}),
}


def architecture(config: dict[str, Any]) -> Architecture:
    start = config.get("decoder_start_token_id")
    return Architecture(
        vocab_size=config["vocab_size"],
        hidden_size=config["d_model"],
        mlp_size=config["d_ff"],
        heads=config["num_heads"],
        kv_heads=config["num_heads"],
        head_size=config["d_kv"],
        layers=(LayerKind(),) * config["num_decoder_layers"],
        max_positions=MAX_POSITIONS,
        norm_eps=config["layer_norm_epsilon"],
        activation=config["dense_act_fn"],
        tied_head=config["tie_word_embeddings"],
        init_std=config["initializer_factor"] * (config["d_model"] * config["d_kv"] ** 0.5) ** -0.5,
        mlp="gated" if config["is_gated_act"] else "plain",
        attention_scale=1,
        logit_scale=config["d_model"] ** -0.5 if config["scale_decoder_outputs"] else 1,
        encoder=EncoderSettings(
            layers=config["num_layers"],
            buckets=config["relative_attention_num_buckets"],
            max_distance=config["relative_attention_max_distance"],
            start_id=config["pad_token_id"] if start is None else start,
        ),
    )


_DROPPED = "embedding", "attention", "mixer_output", "activation", "feed_forward_output", "output"
FAMILY = Family(
    model_type="t5",
    architecture=architecture,
    names=NAMES,
    classes={"seq2seq": "T5ForConditionalGeneration"},
    aliases={"encoder.embed_tokens": "shared", "decoder.embed_tokens": "shared"},
    spare=(r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias",),
    dropout=dict.fromkeys(_DROPPED, "dropout_rate") | {"classifier": "classifier_dropout"},
)
