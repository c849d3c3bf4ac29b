"""What all sections share: strictness, and words read in any case."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)


def word(**synonyms: str) -> BeforeValidator:
    """Read a choice in any case, and by its other names."""

    def read(value: Any) -> Any:
        return synonyms.get(value.lower(), value.lower()) if isinstance(value, str) else value

    return BeforeValidator(read)


DType = Annotated[
    Literal["auto", "bf16", "fp16", "fp32"],
    word(bfloat16="bf16", float16="fp16", f16="fp16", float32="fp32", f32="fp32"),
]
