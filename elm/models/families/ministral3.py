"""Ministral 3 and Devstral 2: Mistral whose queries grow beyond the trained length."""

from typing import Any

from elm.layers.norm import NormSpec
from elm.layers.spec import ModelSpec
from elm.models import common
from elm.models.families import llama, mistral
from elm.models.family import Family, decoder_classes
from elm.ops.rope import QueryScale


def query_scale(config: dict[str, Any]) -> QueryScale:
    rope = config["rope_parameters"]
    return QueryScale(rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"])


def architecture(config: dict[str, Any]) -> ModelSpec:
    norm = NormSpec(config["rms_norm_eps"])
    attention = common.attention(config, window=config["sliding_window"], query_scale=query_scale(config))
    return common.decoder(
        config, [common.block(attention, common.mlp(config), norm)] * config["num_hidden_layers"], norm
    )


FAMILY = Family(
    model_type="ministral3",
    architecture=architecture,
    names=llama.NAMES,
    classes=decoder_classes("Ministral3"),
    wrappers=(mistral.WRAPPER,),
)
