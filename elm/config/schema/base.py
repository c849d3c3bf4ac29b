"""What all sections share: strictness, case-insensitive choices, and the marks on path fields."""

import os
import re
from enum import Enum, auto
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field


class Section(BaseModel):
    # Building a validator for each section by itself would slow every command's start.
    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True
    )

    def replace(self, **changes: object) -> Self:
        """Return a copy with new values, which are not validated."""
        return self.model_copy(update=changes)

    def replace_in(self, section: str, **changes: object) -> Self:
        """Return a copy with new values in a nested section."""
        return self.replace(**{section: getattr(self, section).replace(**changes)})


def word(**synonyms: str) -> BeforeValidator:
    """Accept a choice in any case, or by one of its synonyms."""

    def read(value: object) -> Any:
        return synonyms.get(value.lower(), value.lower()) if isinstance(value, str) else value

    return BeforeValidator(read)


class PathRole(Enum):
    """Marks a field whose value the loader makes absolute."""

    INPUT = auto()
    OUTPUT = auto()
    FUNCTION = auto()


def is_url(path: str) -> bool:
    """Also true for `s3:/bucket`, since pathlib collapses the two slashes."""
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+]+:/", path))


def url_error(path: str | os.PathLike[str]) -> str:
    mounts = {"gs": "`gcsfuse BUCKET /mnt/bucket`", "s3": "`mount-s3 BUCKET /mnt/bucket`"}
    tool = mounts.get(os.fspath(path).partition(":")[0].lower(), "`rclone mount`")
    return f"is a URL, but elm writes only to folders. Mount the bucket, as with {tool}, and name a folder in it."


def _not_a_url(path: str) -> str:
    if is_url(path):
        raise ValueError(url_error(path))
    return path


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"is not a regular expression: {error}.") from None
    return pattern


Regex = Annotated[str, AfterValidator(_compiles)]
Pattern = Annotated[str, Field(min_length=1), AfterValidator(_compiles)]
# Looked up in the working directory, then beside the config. A value found in neither, such as a hub id, is kept.
InputPath = Annotated[str, Field(min_length=1), PathRole.INPUT]
# Relative to the working directory.
OutputPath = Annotated[str, Field(min_length=1), PathRole.OUTPUT, AfterValidator(_not_a_url)]

DType = Annotated[
    Literal["auto", "bf16", "fp16", "fp32"],
    word(bfloat16="bf16", float16="fp16", f16="fp16", float32="fp32", f32="fp32"),
]
