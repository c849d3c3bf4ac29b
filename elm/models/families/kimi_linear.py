"""Moonshot's Kimi Linear."""

from elm.layers.mixers.delta_net import KdaSpec
from elm.layers.spec import ModelSpec
from elm.models import common
from elm.models.common import Config, in_layers
from elm.models.families import deepseek, family, mistral
from elm.models.family import by_layer_type, generator_classes, refuse_unless
from elm.models.rules import Rule, Split, Squeeze, squeezed

_KDA = "layers.{layer}.linear_attention"
_IN_LAYER = {
    "linear_attention": "self_attn",
    "mlp.router.selection_bias": "block_sparse_moe.gate.e_score_correction_bias",
    "mlp.shared_experts": "block_sparse_moe.shared_experts",
}
_FUSED_CONV = {
    f"{_KDA}.{name}_conv1d.weight": Rule((Squeeze(1), Split(part, 3)), "model.layers.{layer}.self_attn.conv1d.weight")
    for part, name in enumerate("qkv")
}


@family(
    "kimi_linear",
    generator_classes("KimiLinear"),
    mistral.MIXTRAL_NAMES | in_layers(_IN_LAYER),
    rules=dict.fromkeys(_FUSED_CONV, squeezed(1)) | {f"{_KDA}.A_log": squeezed(0, 0, 1)},
    other_rules=_FUSED_CONV,
    # When transformers restores the published names, it also moves the dense MLPs.
    renames=mistral.MIXTRAL_RENAMES | {r"\.forget_gate\.": ".", r"\.block_sparse_moe\.(?=\w+_proj\.)": ".mlp."},
    held=mistral.MIXTRAL_HELD | {r"\.(?=f_[ab]_proj\b)": ".forget_gate."},
)
def kimi_linear(config: Config) -> ModelSpec:
    """Kimi Linear: three layers of KDA to one of latent attention without RoPE, and DeepSeek-V3's experts."""
    refuse_unless(config, mla_use_nope=True, moe_router_activation_func="sigmoid")
    kda = KdaSpec(
        hidden_size=config["hidden_size"],
        heads=config["linear_num_heads"],
        head_size=config["linear_head_dim"],
        taps=config["linear_conv_kernel_dim"],
        activation=config["hidden_act"],
        norm=common.rms_norm(config),
    )
    mixers = by_layer_type(config, full_attention=deepseek.latent_attention(config, rotary=False), linear_attention=kda)
    router = deepseek.router(config | {"n_routed_experts": config["num_experts"]})
    return common.decoder(config, mixers, deepseek.feed_forwards(config, router))
