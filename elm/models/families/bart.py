"""BART, and Whisper, which has BART's blocks."""

from elm.layers.block import BlockSpec, Norms
from elm.layers.encoders import AudioSpec
from elm.layers.ffn.mlp import MlpSpec
from elm.layers.norm import NormSpec
from elm.layers.spec import EmbeddingSpec, EncoderSpec, HeadSpec, ModelSpec
from elm.models import common
from elm.models.common import Config, within
from elm.models.families import family
from elm.models.family import refuse_unless
from elm.models.rules import squeezed

_NORM = NormSpec(1e-5, "layer")
_DROPOUT = common.dropout("attention_dropout", "dropout", embedding="dropout", activation="activation_dropout")


def _block_names(stack: str, half: str, norm: str) -> dict[str, str]:
    """`norm` is the suffix of elm's names for a block's norms."""
    names = {"mlp.in_proj": "fc1", "mlp.down_proj": "fc2", f"mlp_{norm}": "final_layer_norm"}
    for module, stored in (("attention", "self_attn"), ("cross_attention", "encoder_attn")):
        names |= {module: stored, f"{module}.o_proj": f"{stored}.out_proj"}
        names[f"{module.partition('_')[0]}_{norm}"] = f"{stored}_layer_norm"
    return within(f"{stack}.{{layer}}", f"model.{half}.layers.{{layer}}", names)


_BART_NAMES = {
    "embedding": "model.shared",
    "head": "lm_head",
    "logits_bias.bias": "final_logits_bias",
    "pooler": "classification_head.dense",
    "classifier": "classification_head.out_proj",
    "encoder.position_embedding": "model.encoder.embed_positions",
    "encoder.norm": "model.encoder.layernorm_embedding",
    "position_embedding": "model.decoder.embed_positions",
    "decoder.norm": "model.decoder.layernorm_embedding",
    **_block_names("encoder.layers", "encoder", "output_norm"),
    **_block_names("decoder.layers", "decoder", "output_norm"),
    # A classifier holds the decoder's modules directly.
    "norm": "model.decoder.layernorm_embedding",
    **_block_names("layers", "decoder", "output_norm"),
}
_WHISPER_NAMES = {
    "audio_embedding": "model.encoder",
    "audio_embedding.positions": "model.encoder.embed_positions.weight",
    "encoder.norm": "model.encoder.layer_norm",
    "embedding": "model.decoder.embed_tokens",
    "position_embedding": "model.decoder.embed_positions",
    "decoder.norm": "model.decoder.layer_norm",
    "head": "proj_out",
    **_block_names("encoder.layers", "encoder", "norm"),
    **_block_names("decoder.layers", "decoder", "norm"),
}


@family(
    "bart",
    {"seq2seq": "BartForConditionalGeneration", "sequence-classification": "BartForSequenceClassification"},
    _BART_NAMES,
    aliases={
        f"{stem}{half}.embed_tokens": "model.shared" for stem in ("model.", "") for half in ("encoder", "decoder")
    },
    spare=(r"(en|de)coder\.version", "final_logits_bias"),
    rules={"logits_bias.bias": squeezed(0)},
    dropout=_DROPOUT | dict.fromkeys(("pooler", "classifier"), "classifier_dropout"),
)
def bart(config: Config) -> ModelSpec:
    """BART."""
    # If untied, transformers gives the encoder and the decoder separate embeddings, and ignores the shared ones.
    refuse_unless(config, tie_word_embeddings=True)
    norms, scale = Norms(output=_NORM, after_sum=True), config["d_model"] ** 0.5 if config["scale_embedding"] else 1
    start, end = config["decoder_start_token_id"], config["eos_token_id"]
    return ModelSpec(
        vocab_size=config["vocab_size"],
        hidden_size=config["d_model"],
        max_positions=config["max_position_embeddings"],
        init_std=config["init_std"],
        blocks=_blocks(config, "decoder", norms),
        norm=_NORM,
        embedding=EmbeddingSpec(scale=scale, first_position=2, normalized=True),
        head=HeadSpec(tied=config["tie_word_embeddings"], fixed_bias=True, pooler_activation="tanh"),
        encoder=EncoderSpec(
            blocks=_blocks(config, "encoder", norms), start_id=start, end_id=end[0] if isinstance(end, list) else end
        ),
    )


@family("whisper", {"speech-to-text": "WhisperForConditionalGeneration"}, _WHISPER_NAMES, dropout=_DROPOUT)
def whisper(config: Config) -> ModelSpec:
    """Whisper and Distil-Whisper."""
    refuse_unless(config, scale_embedding=False)
    return ModelSpec(
        vocab_size=config["vocab_size"],
        hidden_size=config["d_model"],
        max_positions=config["max_target_positions"],
        init_std=config["init_std"],
        blocks=_blocks(config, "decoder", Norms(_NORM), key_bias=False),
        norm=_NORM,
        embedding=EmbeddingSpec(first_position=0),
        head=HeadSpec(tied=config["tie_word_embeddings"]),
        encoder=EncoderSpec(
            blocks=_blocks(config, "encoder", Norms(_NORM), key_bias=False),
            start_id=config["decoder_start_token_id"],
            audio=AudioSpec(mel_bins=config["num_mel_bins"], positions=config["max_source_positions"]),
        ),
    )


def _blocks(config: Config, half: str, norms: Norms, *, key_bias: bool = True) -> tuple[BlockSpec, ...]:
    hidden, size, activation = config["d_model"], config[f"{half}_ffn_dim"], config["activation_function"]
    attention = common.multi_head(hidden, config[f"{half}_attention_heads"], key_bias=key_bias)
    mlp = MlpSpec(hidden_size=hidden, size=size, activation=activation, form="plain", bias=True)
    block = (common.block if half == "encoder" else common.cross_block)(attention, mlp, norms)
    return (block,) * config[f"{half}_layers"]
