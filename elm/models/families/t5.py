"""Google's T5."""

from dataclasses import replace

from elm.layers.block import Norms
from elm.layers.ffn.mlp import MlpSpec
from elm.layers.norm import NormSpec
from elm.layers.spec import EmbeddingSpec, EncoderSpec, HeadSpec, ModelSpec, RelativeBiasSpec
from elm.models import common
from elm.models.common import Config, within
from elm.models.families import family

# Relative positions have no limit. This one bounds the score matrices, although the tokenizers say 512.
MAX_POSITIONS = 4096
_DROPPED = "embedding", "attention", "mixer_output", "activation", "feed_forward_output", "output"


def _names(half: str, attentions: dict[str, str]) -> dict[str, str]:
    names, last = {}, len(attentions)
    for index, (module, stored) in enumerate(attentions.items()):
        names[f"{module.partition('_')[0]}_norm"] = f"{index}.layer_norm"
        names |= {f"{module}.{letter}_proj": f"{index}.{stored}.{letter}" for letter in "qkvo"}
    mlp = {"gate_proj": "wi_0", "up_proj": "wi_1", "in_proj": "wi", "down_proj": "wo"}
    names |= within("mlp", f"{last}.DenseReluDense", mlp) | {"mlp_norm": f"{last}.layer_norm"}
    outer = {"distance_bias": "block.0.layer.0.SelfAttention.relative_attention_bias", "norm": "final_layer_norm"}
    return within(half, half, outer | within("layers.{layer}", "block.{layer}.layer", names))


NAMES = {
    "embedding": "shared",
    "head": "lm_head",
    **_names("encoder", {"attention": "SelfAttention"}),
    **_names("decoder", {"attention": "SelfAttention", "cross_attention": "EncDecAttention"}),
}


@family(
    "t5",
    {"seq2seq": "T5ForConditionalGeneration"},
    NAMES,
    overflows_fp16=True,
    aliases={"encoder.embed_tokens": "shared", "decoder.embed_tokens": "shared"},
    spare=(r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias",),
    dropout=dict.fromkeys(_DROPPED, "dropout_rate") | {"classifier": "classifier_dropout"},
)
def t5(config: Config) -> ModelSpec:
    """T5 and Flan-T5."""
    hidden, heads, norm = config["d_model"], config["num_heads"], NormSpec(config["layer_norm_epsilon"])
    attention = common.multi_head(hidden, heads, bias=False, head_size=config["d_kv"], scale=1)
    mlp = MlpSpec(hidden_size=hidden, size=config["d_ff"], activation=config["dense_act_fn"])
    mlp = mlp if config["is_gated_act"] else replace(mlp, form="plain")
    buckets, distance = config["relative_attention_num_buckets"], config["relative_attention_max_distance"]
    bias = RelativeBiasSpec(heads=heads, buckets=buckets, max_distance=distance, causal=True)
    start = config.get("decoder_start_token_id")
    return ModelSpec(
        vocab_size=config["vocab_size"],
        hidden_size=hidden,
        max_positions=MAX_POSITIONS,
        init_std=config["initializer_factor"] * (hidden * config["d_kv"] ** 0.5) ** -0.5,
        blocks=(common.cross_block(attention, mlp, Norms(norm)),) * config["num_decoder_layers"],
        norm=norm,
        embedding=EmbeddingSpec(init_std=1.0),
        head=HeadSpec(tied=config["tie_word_embeddings"], scale=hidden**-0.5 if config["scale_decoder_outputs"] else 1),
        relative_bias=bias,
        encoder=EncoderSpec(
            blocks=(common.block(attention, mlp, Norms(norm)),) * config["num_layers"],
            relative_bias=replace(bias, causal=False),
            start_id=config["pad_token_id"] if start is None else start,
        ),
    )
