"""gpt-oss: attention sinks, a window in every other layer, and experts with biases."""

from dataclasses import replace
from typing import Any

from elm.layers.ffn.moe import ClampedSwiglu, MoESpec, RouterSpec
from elm.layers.norm import NormSpec
from elm.layers.spec import ModelSpec
from elm.models import common
from elm.models.families import qwen3_moe
from elm.models.family import Family, decoder_classes
from elm.models.rules import Rule, Split, Stack, Transform, Transpose

NAMES = qwen3_moe.NAMES | {"layers.{layer}.mlp.router": "model.layers.{layer}.mlp.router"}


def _rules(own: str, stored: str, *split: Transform) -> dict[str, Rule]:
    own, stored = "layers.{layer}.mlp." + own, "model.layers.{layer}.mlp.experts." + stored
    return {
        f"{own}.weight": Rule((Stack(), Transpose(), *split), stored),
        f"{own}.bias": Rule((Stack(), *split), f"{stored}_bias"),
    }


RULES = {
    **_rules("gate_experts", "gate_up_proj", Split(0, 2, interleaved=True)),
    **_rules("up_experts", "gate_up_proj", Split(1, 2, interleaved=True)),
    **_rules("down_experts", "down_proj"),
}


def architecture(config: dict[str, Any]) -> ModelSpec:
    attention = common.attention(config, sinks=True)
    router = RouterSpec(
        num_experts=config["num_local_experts"],
        top_k=config["num_experts_per_tok"],
        bias=True,
        balance_weight=config["router_aux_loss_coef"],
    )
    moe = MoESpec(
        hidden_size=config["hidden_size"],
        size=config["intermediate_size"],
        activation=ClampedSwiglu(config["swiglu_alpha"], config["swiglu_limit"]),
        router=router,
        bias=True,
    )
    norm = NormSpec(config["rms_norm_eps"])
    blocks = [common.block(replace(attention, window=window), moe, norm) for window in common.windows(config)]
    return common.decoder(config, blocks, norm)


FAMILY = Family(
    model_type="gpt_oss", architecture=architecture, names=NAMES, rules=RULES, classes=decoder_classes("GptOss")
)
