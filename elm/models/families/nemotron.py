"""NVIDIA's Nemotron models."""

from dataclasses import replace

from elm.layers.block import BlockSpec, Norms
from elm.layers.mixers.mamba2 import Mamba2Spec, step_limits
from elm.layers.norm import NormSpec
from elm.layers.spec import ModelSpec
from elm.models import common
from elm.models.common import Config, in_layers
from elm.models.families import deepseek, family, require
from elm.models.family import by_layer_type, decoder_classes, generator_classes, refuse_unless

_IN_LAYER = {
    **dict.fromkeys(("attention_norm", "mlp_norm"), "norm"),
    **dict.fromkeys(("attention", "mamba", "mlp"), "mixer"),
    "mlp.in_proj": "mixer.up_proj",
    "mlp.shared_experts.in_proj": "mixer.shared_experts.up_proj",
    "mlp.router": "mixer.gate",
    "mlp.router.selection_bias": "mixer.gate.e_score_correction_bias",
    "mlp.up_experts": "mixer.experts.{expert}.up_proj",
    "mlp.down_experts": "mixer.experts.{expert}.down_proj",
    "mlp.to_latent": "mixer.fc1_latent_proj",
    "mlp.from_latent": "mixer.fc2_latent_proj",
}
_OUTER = {"embedding": "backbone.embeddings", "norm": "backbone.norm_f", "head": "lm_head"}


@family("nemotron", decoder_classes("Nemotron"), common.PLAIN_MLP_NAMES)
def nemotron(config: Config) -> ModelSpec:
    """Nemotron-4 and Minitron: layer norms that store their weight minus 1, partial RoPE, and an ungated MLP."""
    require(config, "num_key_value_heads")
    norm = NormSpec(config["norm_eps"], "layer_plus_one")
    mlp = common.mlp(config, form="plain", bias=config["mlp_bias"])
    return common.decoder(config, common.attention(config, partial_rotary=True), mlp, norm)


@family(
    "nemotron_h",
    generator_classes("NemotronH"),
    _OUTER | in_layers(_IN_LAYER, "backbone.layers"),
    rules=common.MAMBA_RULES,
    prefix="backbone",
    other_prefixes=("model",),
    carried=("mtp",),
    held={r"^backbone\b": "model"},
)
def nemotron_h(config: Config) -> ModelSpec:
    """Nemotron-H and Nemotron 3: each layer is just one of Mamba2, attention without RoPE, an MLP or experts."""
    refuse_unless(config, attention_bias=False, sliding_window=None)
    norm = NormSpec(config["layer_norm_epsilon"])
    mamba = Mamba2Spec(
        hidden_size=config["hidden_size"],
        heads=config["mamba_num_heads"],
        head_size=config["mamba_head_dim"],
        state_size=config["ssm_state_size"],
        groups=config["n_groups"],
        taps=config["conv_kernel"],
        activation=config["mamba_hidden_act"],
        norm=replace(norm, groups=config["n_groups"]),
        input_bias=config["use_bias"],
        output_bias=config["use_bias"],
        conv_bias=config["use_conv_bias"],
        step_limits=step_limits(config["time_step_limit"]),
    )
    mlp = common.mlp(config, activation=config["mlp_hidden_act"], form="plain", bias=config["mlp_bias"])
    moe = common.moe(
        config,
        deepseek.router(config),
        size=config["moe_intermediate_size"],
        activation=mlp.activation,
        shared=replace(mlp, size=config["moe_shared_expert_intermediate_size"]),
        gated=False,
        latent_size=config["moe_latent_size"],
        latent_bias=mlp.bias,
    )
    blocks = by_layer_type(
        {"layer_types": config["layers_block_type"]},
        linear_attention=BlockSpec(mixer=mamba, mixer_norms=Norms(norm)),
        full_attention=BlockSpec(mixer=common.attention(config, rope=None), mixer_norms=Norms(norm)),
        mlp=BlockSpec(feed_forward=mlp, feed_forward_norms=Norms(norm)),
        moe=BlockSpec(feed_forward=moe, feed_forward_norms=Norms(norm)),
    )
    return common.model(config, blocks, norm)
