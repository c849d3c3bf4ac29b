"""ERNIE 4.5's mixtures of experts: a softmax router with a selection bias, and a rope on neighbouring features."""

from dataclasses import replace
from typing import Any

from elm.layers.ffn.moe import MoESpec, RouterSpec
from elm.layers.norm import NormSpec
from elm.layers.spec import ModelSpec
from elm.models import common
from elm.models.families import qwen3_moe
from elm.models.family import Family, generator_classes, refuse_unless
from elm.models.rules import Rule, Squeeze

_BIAS = "layers.{layer}.mlp.router.selection_bias"
NAMES = qwen3_moe.NAMES | {_BIAS: "model.layers.{layer}.mlp.moe_statics.e_score_correction_bias"}


def architecture(config: dict[str, Any]) -> ModelSpec:
    refuse_unless(config, use_bias=False)
    norm, mlp, size = NormSpec(config["rms_norm_eps"]), common.mlp(config), config["moe_intermediate_size"]
    router = RouterSpec(
        num_experts=config["moe_num_experts"],
        top_k=config["moe_k"],
        selection_bias=True,
        selection_bias_is_parameter=True,
        balance_weight=config["router_aux_loss_coef"],
    )
    shared = replace(mlp, size=size * config["moe_num_shared_experts"]) if config["moe_num_shared_experts"] else None
    moe = MoESpec(hidden_size=config["hidden_size"], size=size, activation=mlp.activation, router=router, shared=shared)
    span = range(config["moe_layer_start_index"], config["moe_layer_end_index"] + 1)
    sparse = {layer for layer in span if (layer + 1) % config["moe_layer_interval"] == 0}
    attention = common.attention(config, interleaved=True)
    blocks = [common.block(attention, moe if at in sparse else mlp, norm) for at in range(config["num_hidden_layers"])]
    return common.decoder(config, blocks, norm)


FAMILY = Family(
    model_type="ernie4_5_moe",
    architecture=architecture,
    names=NAMES,
    rules={_BIAS: Rule((Squeeze(0),))},
    classes=generator_classes("Ernie4_5_Moe"),
    carried=(r"mtp_\w+",),
    renames={r"\.gate\.moe_statics\.": ".moe_statics."},
)
