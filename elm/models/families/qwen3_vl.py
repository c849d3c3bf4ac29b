"""The text model of Qwen3-VL: Qwen3 with positions in time, height and width."""

from collections.abc import Callable
from typing import Any

from elm.layers.architecture import Architecture
from elm.models.common import axes_in_turn, without_sections
from elm.models.families import llama, qwen2_vl, qwen3
from elm.models.family import Family
from elm.models.vision import qwen
from elm.models.wrapper import Wrapper, wrapper_classes


def architecture(config: dict[str, Any], read: Callable[..., Architecture] = qwen3.architecture) -> Architecture:
    config, sections = without_sections(config, (24, 20, 20))
    plain = read(config | {"sliding_window": None})
    return qwen2_vl.with_axes(plain, axes_in_turn(sections, plain.head_size // 2))


WRAPPER = Wrapper(
    model_type="qwen3_vl",
    text_type="qwen3_vl_text",
    classes=wrapper_classes("Qwen3VL"),
    towers=("visual",),
    vision=qwen.with_learned_positions,
)
FAMILY = Family(
    model_type="qwen3_vl_text",
    architecture=architecture,
    names=llama.NAMES,
    classes={"embedding": "Qwen3VLTextModel", "causal-lm": "Qwen3VLForConditionalGeneration"},
    wrappers=(WRAPPER,),
)
