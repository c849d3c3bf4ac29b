"""Whisper and Distil-Whisper."""

from typing import Any

from elm.layers.block import Norms
from elm.layers.encoders import AudioSpec
from elm.layers.spec import EmbeddingSpec, EncoderSpec, HeadSpec, ModelSpec
from elm.models.families.bart import DROPOUT, NORM, block_names, blocks
from elm.models.family import Family, refuse_unless


def architecture(config: dict[str, Any]) -> ModelSpec:
    refuse_unless(config, scale_embedding=False)
    return ModelSpec(
        vocab_size=config["vocab_size"],
        hidden_size=config["d_model"],
        max_positions=config["max_target_positions"],
        init_std=config["init_std"],
        blocks=blocks(config, "decoder", Norms(NORM), key_bias=False),
        norm=NORM,
        embedding=EmbeddingSpec(first_position=0),
        head=HeadSpec(tied=config["tie_word_embeddings"]),
        encoder=EncoderSpec(
            blocks=blocks(config, "encoder", Norms(NORM), key_bias=False),
            start_id=config["decoder_start_token_id"],
            audio=AudioSpec(mel_bins=config["num_mel_bins"], positions=config["max_source_positions"]),
        ),
    )


FAMILY = Family(
    model_type="whisper",
    architecture=architecture,
    names={
        "audio_embedding": "model.encoder",
        "audio_embedding.positions": "model.encoder.embed_positions.weight",
        "encoder.norm": "model.encoder.layer_norm",
        "embedding": "model.decoder.embed_tokens",
        "position_embedding": "model.decoder.embed_positions",
        "decoder.norm": "model.decoder.layer_norm",
        "head": "proj_out",
        **block_names("encoder.layers", "encoder", "norm"),
        **block_names("decoder.layers", "decoder", "norm"),
    },
    classes={"speech-to-text": "WhisperForConditionalGeneration"},
    dropout=DROPOUT,
)
