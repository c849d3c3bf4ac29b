"""MiniMax-M2: Mixtral's layout, with a sigmoid router and norms over all heads' queries and keys."""

from typing import Any

from elm.layers.ffn.moe import MoESpec, RouterSpec
from elm.layers.norm import NormSpec
from elm.layers.spec import ModelSpec
from elm.models import common
from elm.models.families import mixtral
from elm.models.family import Family, generator_classes, refuse_unless

NAMES = mixtral.NAMES | {
    "layers.{layer}.mlp.router.selection_bias": "model.layers.{layer}.block_sparse_moe.e_score_correction_bias"
}


def architecture(config: dict[str, Any]) -> ModelSpec:
    refuse_unless(config, scoring_func="sigmoid", use_qk_norm=True, use_routing_bias=True)
    norm = NormSpec(config["rms_norm_eps"])
    router = RouterSpec(
        num_experts=config["num_local_experts"],
        top_k=config["num_experts_per_tok"],
        scoring="sigmoid",
        selection_bias=True,
        balance_weight=config["router_aux_loss_coef"],
    )
    size, activation = config["intermediate_size"], config["hidden_act"]
    moe = MoESpec(hidden_size=config["hidden_size"], size=size, activation=activation, router=router)
    attention = common.attention(config, partial_rotary=True, qk_norm=norm, qk_norm_over="all_heads")
    return common.decoder(config, [common.block(attention, moe, norm)] * config["num_hidden_layers"], norm)


FAMILY = Family(
    model_type="minimax_m2",
    architecture=architecture,
    names=NAMES,
    classes=generator_classes("MiniMaxM2"),
    renames=mixtral.RENAMES,
    held=mixtral.HELD,
)
