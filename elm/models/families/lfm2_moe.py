"""LFM2 with experts after its first layers."""

from typing import Any

from elm.layers.ffn.moe import MoESpec, RouterSpec
from elm.layers.norm import NormSpec
from elm.layers.spec import ModelSpec
from elm.models import common
from elm.models.families import lfm2, require
from elm.models.family import Family, generator_classes

_MOE = "model.layers.{layer}.feed_forward"
NAMES = lfm2.NAMES | {
    "layers.{layer}.mlp.router": f"{_MOE}.gate",
    "layers.{layer}.mlp.router.selection_bias": f"{_MOE}.expert_bias",
    "layers.{layer}.mlp.gate_experts": _MOE + ".experts.{expert}.w1",
    "layers.{layer}.mlp.up_experts": _MOE + ".experts.{expert}.w3",
    "layers.{layer}.mlp.down_experts": _MOE + ".experts.{expert}.w2",
}


def architecture(config: dict[str, Any]) -> ModelSpec:
    require(config, "layer_types")
    norm, mlp = NormSpec(config["norm_eps"]), common.mlp(config, activation="silu")
    router = RouterSpec(
        num_experts=config["num_experts"],
        top_k=config["num_experts_per_tok"],
        scoring="sigmoid",
        normalized=config["norm_topk_prob"],
        scale=config["routed_scaling_factor"],
        selection_bias=config["use_expert_bias"],
    )
    size = config["moe_intermediate_size"]
    moe = MoESpec(hidden_size=config["hidden_size"], size=size, activation="silu", router=router)
    blocks = [
        common.block(mixer, mlp if layer < config["num_dense_layers"] else moe, norm)
        for layer, mixer in enumerate(lfm2.mixers(config))
    ]
    return common.decoder(config, blocks, norm)


FAMILY = Family(
    model_type="lfm2_moe",
    architecture=architecture,
    names=NAMES,
    rules=lfm2.RULES,
    classes=generator_classes("Lfm2Moe"),
)
