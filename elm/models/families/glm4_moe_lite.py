"""GLM-4.7-Flash: DeepSeek-V3's blocks, with a list of the layers that have experts."""

from typing import Any

from elm.layers.spec import ModelSpec
from elm.models.families import deepseek_v3
from elm.models.family import Family, generator_classes


def architecture(config: dict[str, Any]) -> ModelSpec:
    return deepseek_v3.architecture(config)


FAMILY = Family(
    model_type="glm4_moe_lite",
    architecture=architecture,
    names=deepseek_v3.NAMES,
    classes=generator_classes("Glm4MoeLite"),
)
