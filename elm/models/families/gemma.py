"""Gemma 1 to 3."""

from typing import Any

from elm.layers.block import Norms
from elm.layers.mixers.attention import AttentionSpec
from elm.layers.spec import EmbeddingSpec, HeadSpec, ModelSpec
from elm.models import common
from elm.models.common import Config, in_layers
from elm.models.families import family
from elm.models.family import decoder_classes, refuse_unless
from elm.models.vision.gemma import GEMMA3

NAMES = common.NAMES | in_layers(
    {
        "mlp_norm": "pre_feedforward_layernorm",
        "attention_output_norm": "post_attention_layernorm",
        "mlp_output_norm": "post_feedforward_layernorm",
    }
)
_GEMMA3_CLASSES = decoder_classes("Gemma3Text") | {"causal-lm": "Gemma3ForCausalLM"}


@family("gemma", decoder_classes("Gemma"))
def gemma(config: Config) -> ModelSpec:
    """Gemma 1 and CodeGemma: Llama with scaled embeddings, and norms that store their weight minus 1."""
    return _decoder(config, common.attention_layers(config, bias=config["attention_bias"]))


@family("gemma2", decoder_classes("Gemma2"), NAMES, overflows_fp16=True)
def gemma2(config: Config, *, qk_norm: bool = False) -> ModelSpec:
    """Gemma 2: norms before and after each part, soft caps, and a sliding window in every other layer."""
    config, norm = config | {"hidden_act": config["hidden_activation"]}, common.rms_norm(config, "rms_plus_one")
    attention = common.attention_layers(
        config,
        bias=config["attention_bias"],
        window=config["sliding_window"],
        scale=config["query_pre_attn_scalar"] ** -0.5,
        soft_cap=config["attn_logit_softcapping"],
        qk_norm=norm if qk_norm else None,
    )
    head = HeadSpec(soft_cap=config["final_logit_softcapping"])
    return _decoder(config, attention, norms=Norms(norm, norm), head=head)


@family("gemma3_text", _GEMMA3_CLASSES, NAMES, wrappers=(GEMMA3,), overflows_fp16=True)
def gemma3(config: Config) -> ModelSpec:
    """Gemma 3's text models: Gemma 2 with QK norm, and separate RoPE for each type of layer."""
    refuse_unless(config, attn_logit_softcapping=None)
    return gemma2(config, qk_norm=True)


def _decoder(config: Config, attention: list[AttentionSpec], **settings: Any) -> ModelSpec:
    refuse_unless(config, use_bidirectional_attention=False)
    norm, embedding = common.rms_norm(config, "rms_plus_one"), EmbeddingSpec(scale=config["hidden_size"] ** 0.5)
    return common.decoder(config, attention, norm=norm, embedding=embedding, **settings)
