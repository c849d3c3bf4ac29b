"""GLM-4.5 to 4.7: DeepSeek-V3's experts, behind grouped attention with partial rotary."""

from typing import Any

from elm.layers.norm import NormSpec
from elm.layers.spec import ModelSpec
from elm.models import common
from elm.models.families import deepseek_v3
from elm.models.family import Family, generator_classes


def architecture(config: dict[str, Any]) -> ModelSpec:
    qk_norm = NormSpec(config["rms_norm_eps"]) if config["use_qk_norm"] else None
    attention = common.attention(config, partial_rotary=True, output_bias=False, qk_norm=qk_norm)
    return deepseek_v3.decoder(config, attention, deepseek_v3.router(config))


FAMILY = Family(
    model_type="glm4_moe", architecture=architecture, names=deepseek_v3.NAMES, classes=generator_classes("Glm4Moe")
)
