"""Baidu's ERNIE 4.5."""

from dataclasses import replace

from elm.layers.spec import ModelSpec
from elm.models import common
from elm.models.common import Config
from elm.models.families import family
from elm.models.family import generator_classes, refuse_unless
from elm.models.rules import squeezed

_BIAS = "layers.{layer}.mlp.router.selection_bias"


@family(
    "ernie4_5_moe",
    generator_classes("Ernie4_5_Moe"),
    common.MOE_NAMES | {_BIAS: "model.layers.{layer}.mlp.moe_statics.e_score_correction_bias"},
    rules={_BIAS: squeezed(0)},
    carried=(r"mtp_\w+",),
    renames={r"\.gate\.moe_statics\.": ".moe_statics."},
)
def ernie4_5_moe(config: Config) -> ModelSpec:
    """ERNIE 4.5's mixtures of experts: a softmax router with a selection bias, and interleaved RoPE."""
    refuse_unless(config, use_bias=False)
    mlp, size, shared = common.mlp(config), config["moe_intermediate_size"], config["moe_num_shared_experts"]
    router = common.router(config, "moe_num_experts", "moe_k", selection_bias=True, selection_bias_is_parameter=True)
    moe = common.moe(config, router, size=size, shared=replace(mlp, size=size * shared) if shared else None)
    span = range(config["moe_layer_start_index"], config["moe_layer_end_index"] + 1)
    sparse = {layer for layer in span if (layer + 1) % config["moe_layer_interval"] == 0}
    feed_forwards = [moe if layer in sparse else mlp for layer in range(config["num_hidden_layers"])]
    return common.decoder(config, common.attention(config, interleaved=True), feed_forwards)
