"""The GLM models."""

from elm.layers.block import Norms
from elm.layers.spec import ModelSpec
from elm.models import common
from elm.models.common import Config, in_layers
from elm.models.families import deepseek, family
from elm.models.family import decoder_classes, generator_classes

_NORMS = in_layers({"attention_output_norm": "post_self_attn_layernorm", "mlp_output_norm": "post_mlp_layernorm"})


@family("glm4", decoder_classes("Glm4"), common.NAMES | _NORMS, overflows_fp16=True)
def glm4(config: Config) -> ModelSpec:
    """GLM-4-0414: norms before and after each part, a fused MLP, and interleaved RoPE on half of each head."""
    attention = common.attention(config, partial_rotary=True, interleaved=True, output_bias=False)
    norm = common.rms_norm(config)
    return common.decoder(config, attention, common.mlp(config, form="fused"), norms=Norms(norm, norm))


@family("glm4_moe", generator_classes("Glm4Moe"), deepseek.NAMES)
def glm4_moe(config: Config) -> ModelSpec:
    """GLM-4.5 to 4.7: DeepSeek-V3's experts, and grouped-query attention with partial RoPE."""
    qk_norm = common.rms_norm(config) if config["use_qk_norm"] else None
    attention = common.attention(config, partial_rotary=True, output_bias=False, qk_norm=qk_norm)
    return common.decoder(config, attention, deepseek.feed_forwards(config, deepseek.router(config)))


@family("glm4_moe_lite", generator_classes("Glm4MoeLite"), deepseek.NAMES)
def glm4_moe_lite(config: Config) -> ModelSpec:
    """GLM-4.7-Flash: DeepSeek-V3's blocks, with a list of the layers that have experts."""
    return deepseek.deepseek_v3(config)
