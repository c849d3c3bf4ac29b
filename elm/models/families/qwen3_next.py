"""Qwen3-Next: Qwen3.5's forerunner, with Qwen2's experts and fused projections in the recurrent layers."""

from typing import Any

from elm.layers.spec import ModelSpec
from elm.models.common import read_rope
from elm.models.families import qwen2_moe, qwen3_5
from elm.models.family import Family, decoder_classes


def architecture(config: dict[str, Any]) -> ModelSpec:
    return qwen3_5.hybrid(config, read_rope(config, config["head_dim"]), qwen2_moe.feed_forwards(config), fused=True)


FAMILY = Family(
    model_type="qwen3_next",
    architecture=architecture,
    names=qwen3_5.NAMES | qwen2_moe.NAMES,
    rules=qwen3_5.RULES,
    classes=decoder_classes("Qwen3Next"),
    carried=("mtp",),
)
