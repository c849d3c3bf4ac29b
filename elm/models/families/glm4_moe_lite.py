"""GLM-4.7-Flash: DeepSeek-V3's blocks, with a list of the layers that have experts."""

from typing import Any

from elm.layers.spec import ModelSpec
from elm.models.families import deepseek_v3
from elm.models.family import Family, generator_classes, refuse_unless


def architecture(config: dict[str, Any]) -> ModelSpec:
    refuse_unless(config, topk_method="noaux_tc")
    return deepseek_v3.decoder(config, deepseek_v3.latent_attention(config), deepseek_v3.router(config))


FAMILY = Family(
    model_type="glm4_moe_lite",
    architecture=architecture,
    names=deepseek_v3.NAMES,
    classes=generator_classes("Glm4MoeLite"),
)
