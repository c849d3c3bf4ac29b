"""Mistral's models."""

from dataclasses import replace

from elm.layers.spec import ModelSpec
from elm.models import common
from elm.models.common import Config
from elm.models.families import deepseek, family
from elm.models.family import Wrapper, decoder_classes, wrapper_classes
from elm.models.rules import fused_experts
from elm.models.vision import llava, pixtral
from elm.ops.rope import QueryScale

MIXTRAL_NAMES = common.NAMES | common.expert_names("block_sparse_moe", "gate", ("w1", "w3", "w2"))
MIXTRAL_RENAMES = {r"\.mlp\.(?=(gate|experts|shared_experts)\.|e_score)": ".block_sparse_moe."}
MIXTRAL_HELD = {r"\.block_sparse_moe\b": ".mlp"}
_MISTRAL3 = Wrapper(
    model_type="mistral3",
    text_type="mistral",
    classes=wrapper_classes("Mistral3"),
    towers=("vision_tower", "multi_modal_projector"),
    vision=pixtral.vision,
)


@family("ministral3", decoder_classes("Ministral3"), wrappers=(_MISTRAL3,))
def ministral3(config: Config) -> ModelSpec:
    """Ministral 3 and Devstral 2: Mistral with queries that are scaled up beyond the trained length."""
    attention = common.attention(config, window=config["sliding_window"], query_scale=_query_scale(config))
    return common.decoder(config, attention)


@family("mistral", decoder_classes("Mistral"), wrappers=(_MISTRAL3, llava.WRAPPER))
def mistral(config: Config) -> ModelSpec:
    """Mistral: Llama with a sliding window."""
    return common.decoder(config, common.attention_layers(config, window=config["sliding_window"]))


@family("ministral", decoder_classes("Ministral"))
def ministral(config: Config) -> ModelSpec:
    """Ministral 8B: Mistral with a sliding window in some layers only."""
    return mistral(config)


@family("mixtral", decoder_classes("Mixtral"), MIXTRAL_NAMES, renames=MIXTRAL_RENAMES, held=MIXTRAL_HELD)
def mixtral(config: Config) -> ModelSpec:
    """Mixtral: Mistral with experts in every layer."""
    attention = common.attention_layers(config, window=config["sliding_window"])
    return common.decoder(config, attention, common.moe(config, common.router(config)))


@family(
    "mistral4",
    decoder_classes("Mistral4"),
    common.MOE_NAMES,
    rules=fused_experts("layers.{layer}.mlp", "model.layers.{layer}.mlp.experts"),
    wrappers=(_MISTRAL3,),
)
def mistral4(config: Config) -> ModelSpec:
    """Mistral Small 4: latent attention with queries that are scaled by position, and a softmax router."""
    # The factor only says which fraction of a whole head is rotated.
    rope = config["rope_parameters"] | {"partial_rotary_factor": 1}
    attention = replace(deepseek.latent_attention(config | {"rope_parameters": rope}), query_scale=_query_scale(config))
    router = deepseek.router(config, scoring="softmax", selection_bias=False)
    return common.decoder(config, attention, deepseek.feed_forwards(config, router))


def _query_scale(config: Config) -> QueryScale:
    rope = config["rope_parameters"]
    return QueryScale(rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"])
