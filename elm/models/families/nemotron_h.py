"""Nemotron-H and Nemotron 3: each layer is just one of Mamba2, attention with no rope, an MLP or experts."""

from dataclasses import replace
from typing import Any

from elm.layers.block import BlockSpec, Norms
from elm.layers.ffn.moe import MoESpec
from elm.layers.mixers.mamba2 import Mamba2Spec, step_limits
from elm.layers.norm import NormSpec
from elm.layers.spec import ModelSpec
from elm.models import common
from elm.models.families import deepseek_v3
from elm.models.family import Family, by_layer_type, generator_classes, refuse_unless
from elm.models.rules import Rule, Squeeze

_MIXER = "backbone.layers.{layer}.mixer"
NAMES = {
    "embedding": "backbone.embeddings",
    "norm": "backbone.norm_f",
    "head": "lm_head",
    "layers.{layer}.attention_norm": "backbone.layers.{layer}.norm",
    "layers.{layer}.mlp_norm": "backbone.layers.{layer}.norm",
    **{f"layers.{{layer}}.{part}": _MIXER for part in ("attention", "mamba", "mlp")},
    "layers.{layer}.mlp.in_proj": f"{_MIXER}.up_proj",
    "layers.{layer}.mlp.shared_experts.in_proj": f"{_MIXER}.shared_experts.up_proj",
    "layers.{layer}.mlp.router": f"{_MIXER}.gate",
    "layers.{layer}.mlp.router.selection_bias": f"{_MIXER}.gate.e_score_correction_bias",
    "layers.{layer}.mlp.up_experts": _MIXER + ".experts.{expert}.up_proj",
    "layers.{layer}.mlp.down_experts": _MIXER + ".experts.{expert}.down_proj",
    "layers.{layer}.mlp.to_latent": f"{_MIXER}.fc1_latent_proj",
    "layers.{layer}.mlp.from_latent": f"{_MIXER}.fc2_latent_proj",
}


def architecture(config: dict[str, Any]) -> ModelSpec:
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
    moe = MoESpec(
        hidden_size=config["hidden_size"],
        size=config["moe_intermediate_size"],
        activation=mlp.activation,
        router=deepseek_v3.router(config),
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
    return common.decoder(config, blocks, norm)


FAMILY = Family(
    model_type="nemotron_h",
    architecture=architecture,
    names=NAMES,
    rules={"layers.{layer}.mamba.conv1d.weight": Rule((Squeeze(1),))},
    classes=generator_classes("NemotronH"),
    prefix="backbone",
    other_prefixes=("model",),
    carried=("mtp",),
    held={r"^backbone\b": "model"},
)
