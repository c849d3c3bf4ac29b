"""The text model of Qwen2-VL: Qwen2 with positions in time, height and width."""

from dataclasses import replace
from typing import Any

from elm.errors import CheckpointError
from elm.layers.architecture import Architecture
from elm.models.common import without_sections
from elm.models.families import llama, qwen2
from elm.models.family import Family
from elm.models.vision import qwen
from elm.models.wrapper import Wrapper, wrapper_classes


def with_axes(plain: Architecture, axes: tuple[int, ...]) -> Architecture:
    if len(axes) != plain.head_size // 2:
        raise CheckpointError(f"its mrope_section must add up to {plain.head_size // 2}.")
    layers = (replace(kind, rope=kind.rope and replace(kind.rope, axes=axes)) for kind in plain.layers)
    return replace(plain, layers=tuple(layers))


def architecture(config: dict[str, Any]) -> Architecture:
    config, sections = without_sections(config, (16, 24, 24))
    axes = tuple(axis % 3 for axis, count in enumerate(sections) for _ in range(count))
    return with_axes(qwen2.architecture(config), axes)


WRAPPER = Wrapper(
    model_type="qwen2_vl",
    text_type="qwen2_vl_text",
    classes=wrapper_classes("Qwen2VL"),
    towers=("visual",),
    may_be_flat=True,
    vision=qwen.first,
)
FAMILY = Family(
    model_type="qwen2_vl_text",
    architecture=architecture,
    names=llama.NAMES,
    classes={"embedding": "Qwen2VLTextModel", "causal-lm": "Qwen2VLForConditionalGeneration"},
    wrappers=(WRAPPER,),
)
