"""What all sections share: strictness, words read in any case, and the marks of paths."""

from enum import Enum, auto
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)


def word(**synonyms: str) -> BeforeValidator:
    """Read a choice in any case, and by its other names."""

    def read(value: Any) -> Any:
        return synonyms.get(value.lower(), value.lower()) if isinstance(value, str) else value

    return BeforeValidator(read)


class PathRole(Enum):
    """Marks a field whose value the loader makes absolute."""

    INPUT = auto()
    OUTPUT = auto()
    FUNCTION = auto()


# Sought in the working directory, then beside the config. A value found in neither, such as a hub id, stays as it is.
InputPath = Annotated[str, Field(min_length=1), PathRole.INPUT]
# Counted from the working directory.
OutputPath = Annotated[str, Field(min_length=1), PathRole.OUTPUT]

DType = Annotated[
    Literal["auto", "bf16", "fp16", "fp32"],
    word(bfloat16="bf16", float16="fp16", f16="fp16", float32="fp32", f32="fp32"),
]
