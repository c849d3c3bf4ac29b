"""BART."""

from collections.abc import Callable
from typing import Any

from elm.layers.block import BlockSpec, Norms
from elm.layers.ffn.mlp import MlpSpec
from elm.layers.mixers.attention import AttentionSpec, CrossAttentionSpec
from elm.layers.norm import NormSpec
from elm.layers.spec import EmbeddingSpec, EncoderSpec, HeadSpec, ModelSpec
from elm.models.family import Family, refuse_unless
from elm.models.rules import Rule, Squeeze

NORM = NormSpec(1e-5, "layer")


def block_names(own: str, half: str, norm: str) -> dict[str, str]:
    """`norm` is how the names of a block's norms end in elm."""
    names = {"mlp.in_proj": "fc1", "mlp.down_proj": "fc2", f"mlp_{norm}": "final_layer_norm"}
    for ours, theirs in (("attention", "self_attn"), ("cross_attention", "encoder_attn")):
        names |= {ours: theirs, f"{ours}.o_proj": f"{theirs}.out_proj"}
        names[f"{ours.partition('_')[0]}_{norm}"] = f"{theirs}_layer_norm"
    return {f"{own}.{{layer}}.{ours}": f"model.{half}.layers.{{layer}}.{theirs}" for ours, theirs in names.items()}


def blocks(config: dict[str, Any], half: str, norms: Norms, *, key_bias: bool = True) -> tuple[BlockSpec, ...]:
    hidden, heads = config["d_model"], config[f"{half}_attention_heads"]

    def attention(kind: Callable[..., AttentionSpec], causal: bool) -> AttentionSpec:
        sizes = {"hidden_size": hidden, "heads": heads, "kv_heads": heads, "head_size": hidden // heads}
        return kind(**sizes, causal=causal, qkv_bias=True, key_bias=key_bias, output_bias=True)

    size, activation = config[f"{half}_ffn_dim"], config["activation_function"]
    block = BlockSpec(
        mixer=attention(AttentionSpec, half == "decoder"),
        cross_attention=attention(CrossAttentionSpec, False) if half == "decoder" else None,
        mixer_norms=norms,
        feed_forward=MlpSpec(hidden_size=hidden, size=size, activation=activation, form="plain", bias=True),
        feed_forward_norms=norms,
    )
    return (block,) * config[f"{half}_layers"]


def architecture(config: dict[str, Any]) -> ModelSpec:
    # Untied, transformers gives the encoder and the decoder a token table each, and does not use the shared one.
    refuse_unless(config, tie_word_embeddings=True)
    norms, scale = Norms(output=NORM, after_sum=True), config["d_model"] ** 0.5 if config["scale_embedding"] else 1
    start, end = config["decoder_start_token_id"], config["eos_token_id"]
    return ModelSpec(
        vocab_size=config["vocab_size"],
        hidden_size=config["d_model"],
        max_positions=config["max_position_embeddings"],
        init_std=config["init_std"],
        blocks=blocks(config, "decoder", norms),
        norm=NORM,
        embedding=EmbeddingSpec(scale=scale, first_position=2, normalized=True),
        head=HeadSpec(tied=config["tie_word_embeddings"], fixed_bias=True, pooler_activation="tanh"),
        encoder=EncoderSpec(
            blocks=blocks(config, "encoder", norms), start_id=start, end_id=end[0] if isinstance(end, list) else end
        ),
    )


DROPOUT = {
    "attention": "attention_dropout",
    "activation": "activation_dropout",
    **dict.fromkeys(("embedding", "mixer_output", "feed_forward_output"), "dropout"),
}
FAMILY = Family(
    model_type="bart",
    architecture=architecture,
    names={
        "embedding": "model.shared",
        "head": "lm_head",
        "logits_bias.bias": "final_logits_bias",
        "pooler": "classification_head.dense",
        "classifier": "classification_head.out_proj",
        "encoder.position_embedding": "model.encoder.embed_positions",
        "encoder.norm": "model.encoder.layernorm_embedding",
        "position_embedding": "model.decoder.embed_positions",
        "decoder.norm": "model.decoder.layernorm_embedding",
        **block_names("encoder.layers", "encoder", "output_norm"),
        **block_names("decoder.layers", "decoder", "output_norm"),
        # A classifier holds the decoder's parts itself.
        "norm": "model.decoder.layernorm_embedding",
        **block_names("layers", "decoder", "output_norm"),
    },
    classes={"seq2seq": "BartForConditionalGeneration", "sequence-classification": "BartForSequenceClassification"},
    aliases={
        f"{stem}{half}.embed_tokens": "model.shared" for stem in ("model.", "") for half in ("encoder", "decoder")
    },
    spare=(r"(en|de)coder\.version", "final_logits_bias"),
    rules={"logits_bias.bias": Rule((Squeeze(0),))},
    dropout=DROPOUT | dict.fromkeys(("pooler", "classifier"), "classifier_dropout"),
)
