"""The text model of Qwen2.5-VL, which is that of Qwen2-VL."""

from dataclasses import replace

from elm.models.families import qwen2_vl
from elm.models.vision import qwen
from elm.models.wrapper import wrapper_classes

WRAPPER = replace(
    qwen2_vl.WRAPPER,
    model_type="qwen2_5_vl",
    text_type="qwen2_5_vl_text",
    classes=wrapper_classes("Qwen2_5_VL"),
    vision=qwen.windowed,
)
FAMILY = replace(
    qwen2_vl.FAMILY,
    model_type="qwen2_5_vl_text",
    classes={"embedding": "Qwen2_5_VLTextModel", "causal-lm": "Qwen2_5_VLForConditionalGeneration"},
    wrappers=(WRAPPER,),
)
