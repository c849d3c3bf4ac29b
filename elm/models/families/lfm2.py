"""Liquid's LFM2."""

from elm.layers.ffn.mlp import FeedForwardSpec
from elm.layers.ffn.moe import RouterSpec
from elm.layers.mixers.recurrent import ShortConvSpec
from elm.layers.norm import NormSpec
from elm.layers.spec import ModelSpec
from elm.models import common
from elm.models.common import Config, PerLayer, in_layers, within
from elm.models.families import family, require
from elm.models.family import by_layer_type, generator_classes
from elm.models.rules import squeezed

_IN_LAYER = {
    "attention_norm": "operator_norm",
    "attention.q_norm": "self_attn.q_layernorm",
    "attention.k_norm": "self_attn.k_layernorm",
    "attention.o_proj": "self_attn.out_proj",
    "conv": "conv",
    "mlp_norm": "ffn_norm",
    **within("mlp", "feed_forward", {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}),
}
NAMES = common.NAMES | in_layers(_IN_LAYER) | {"norm": "model.embedding_norm"}
_MOE_NAMES = NAMES | common.expert_names("feed_forward", "gate", ("w1", "w3", "w2"))
_MOE_NAMES |= in_layers({"mlp.router.selection_bias": "feed_forward.expert_bias"})
RULES = {"layers.{layer}.conv.conv.weight": squeezed(1)}


@family("lfm2", generator_classes("Lfm2"), NAMES, rules=RULES)
def lfm2(config: Config) -> ModelSpec:
    """LFM2: gated short convolutions, with attention in some layers."""
    return _decoder(config, common.mlp(config, size=_mlp_size(config), activation="silu"))


@family("lfm2_moe", generator_classes("Lfm2Moe"), _MOE_NAMES, rules=RULES)
def lfm2_moe(config: Config) -> ModelSpec:
    """LFM2 with experts after its first layers."""
    require(config, "layer_types")
    router = RouterSpec(
        num_experts=config["num_experts"],
        top_k=config["num_experts_per_tok"],
        scoring="sigmoid",
        normalized=config["norm_topk_prob"],
        scale=config["routed_scaling_factor"],
        selection_bias=config["use_expert_bias"],
    )
    mlp, layers = common.mlp(config, activation="silu"), range(len(config["layer_types"]))
    moe = common.moe(config, router, size=config["moe_intermediate_size"], activation="silu")
    return _decoder(config, [mlp if layer < config["num_dense_layers"] else moe for layer in layers])


def _decoder(config: Config, feed_forwards: PerLayer[FeedForwardSpec]) -> ModelSpec:
    norm = NormSpec(config["norm_eps"])
    conv = ShortConvSpec(hidden_size=config["hidden_size"], taps=config["conv_L_cache"], bias=config["conv_bias"])
    mixers = by_layer_type(config, full_attention=common.attention(config, qk_norm=norm), conv=conv)
    return common.decoder(config, mixers, feed_forwards, norm)


def _mlp_size(config: Config) -> int:
    size = config["intermediate_size"]
    if not config["block_auto_adjust_ff_dim"]:
        return size
    size = 2 * size // 3
    if (multiplier := config["block_ffn_dim_multiplier"]) is None:
        return size
    return -(-int(multiplier * size) // config["block_multiple_of"]) * config["block_multiple_of"]
