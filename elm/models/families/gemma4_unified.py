"""The text model of Gemma 4 Unified: Gemma 4 without per-layer embeddings or experts."""

from dataclasses import replace
from typing import Any

from elm.layers.spec import ModelSpec
from elm.models.families import gemma4
from elm.models.wrapper import Wrapper, wrapper_classes


def architecture(config: dict[str, Any]) -> ModelSpec:
    return gemma4.architecture(config | {"hidden_size_per_layer_input": 0, "enable_moe_block": False})


WRAPPER = Wrapper(
    model_type="gemma4_unified",
    text_type="gemma4_unified_text",
    classes=wrapper_classes("Gemma4Unified"),
    towers=("vision_embedder", "embed_vision", "embed_audio"),
    renames={
        r"vision_embedder\.": "embed_vision.",
        r"embed_vision\.(embedding_projection)": r"embed_vision.multimodal_embedder.\1",
    },
)
FAMILY = replace(
    gemma4.FAMILY,
    model_type="gemma4_unified_text",
    architecture=architecture,
    classes={"causal-lm": "Gemma4UnifiedForCausalLM", "embedding": "Gemma4UnifiedTextModel"},
    wrappers=(WRAPPER,),
)
