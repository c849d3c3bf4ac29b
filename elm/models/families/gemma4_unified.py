"""The text model of Gemma 4 Unified: Gemma 4 without per-layer embeddings or experts."""

from dataclasses import replace
from typing import Any

from elm.layers.spec import ModelSpec
from elm.models.families import gemma4


def architecture(config: dict[str, Any]) -> ModelSpec:
    return gemma4.architecture(config | {"hidden_size_per_layer_input": 0, "enable_moe_block": False})


FAMILY = replace(
    gemma4.FAMILY,
    model_type="gemma4_unified_text",
    architecture=architecture,
    classes={"causal-lm": "Gemma4UnifiedForCausalLM", "embedding": "Gemma4UnifiedTextModel"},
)
