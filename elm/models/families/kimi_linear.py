"""Kimi Linear: three layers of KDA to one of latent attention without a rope, and DeepSeek-V3's experts."""

from typing import Any

from elm.layers.mixers.delta_net import KdaSpec
from elm.layers.norm import NormSpec
from elm.layers.spec import ModelSpec
from elm.models import common
from elm.models.families import deepseek_v3, mixtral
from elm.models.family import Family, by_layer_type, generator_classes, refuse_unless
from elm.models.rules import Rule, Split, Squeeze

_MOE, _KDA = "model.layers.{layer}.block_sparse_moe", "layers.{layer}.linear_attention"
NAMES = mixtral.NAMES | {
    _KDA: "model.layers.{layer}.self_attn",
    "layers.{layer}.mlp.router.selection_bias": f"{_MOE}.gate.e_score_correction_bias",
    "layers.{layer}.mlp.shared_experts": f"{_MOE}.shared_experts",
}
RULES = {f"{_KDA}.{name}_conv1d.weight": Rule((Squeeze(1),)) for name in "qkv"}
RULES[f"{_KDA}.A_log"] = Rule((Squeeze(0), Squeeze(0), Squeeze(1)))
FUSED_CONV = {
    f"{_KDA}.{name}_conv1d.weight": Rule((Squeeze(1), Split(at, 3)), "model.layers.{layer}.self_attn.conv1d.weight")
    for at, name in enumerate("qkv")
}
# When transformers restores the published names, it also moves the plain MLPs.
RENAMES = mixtral.RENAMES | {r"\.forget_gate\.": ".", r"\.block_sparse_moe\.(?=\w+_proj\.)": ".mlp."}


def architecture(config: dict[str, Any]) -> ModelSpec:
    refuse_unless(config, mla_use_nope=True, moe_router_activation_func="sigmoid")
    norm = NormSpec(config["rms_norm_eps"])
    kda = KdaSpec(
        hidden_size=config["hidden_size"],
        heads=config["linear_num_heads"],
        head_size=config["linear_head_dim"],
        taps=config["linear_conv_kernel_dim"],
        activation=config["hidden_act"],
        norm=norm,
    )
    attention = deepseek_v3.latent_attention(config, rotary=False)
    mixers = by_layer_type(config, full_attention=attention, linear_attention=kda)
    router = deepseek_v3.router(config | {"n_routed_experts": config["num_experts"]})
    parts = zip(mixers, deepseek_v3.feed_forwards(config, router), strict=True)
    return common.decoder(config, [common.block(*pair, norm) for pair in parts], norm)


FAMILY = Family(
    model_type="kimi_linear",
    architecture=architecture,
    names=NAMES,
    rules=RULES,
    classes=generator_classes("KimiLinear"),
    renames=RENAMES,
    other_rules=FUSED_CONV,
    held=mixtral.HELD | {r"\.(?=f_[ab]_proj\b)": ".forget_gate."},
)
