"""The schema of a merge file, which is mergekit's."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from elm.config.document import Document, Key, map_leaves
from elm.config.overrides import apply_overrides, parse_override
from elm.config.reading import read_document
from elm.config.schema.base import InputPath, word

RecipeSource = str | os.PathLike[str] | Mapping[str, Any]
Parameters = dict[str, Any] | None
DType = Annotated[
    Literal["bfloat16", "float16", "float32", "float64"],
    word(
        **{f"torch.{name}": name for name in ("bfloat16", "float16", "float32", "float64")},
        bf16="bfloat16",
        fp16="float16",
        half="float16",
        fp32="float32",
        float="float32",
        double="float64",
    ),
]


class Node(BaseModel):
    """Published files hold keys that mergekit ignores, so `advice` judges the unknown ones."""

    model_config = ConfigDict(extra="allow", frozen=True, use_attribute_docstrings=True)

    def nodes(self, key: Key = ()) -> Iterator[tuple[Key, "Node"]]:
        """This node and all inside it."""
        yield key, self
        for name in type(self).model_fields:
            value = getattr(self, name)
            inner: dict[Key, Any] = {(name,): value}
            if isinstance(value, dict | list):
                items = value.items() if isinstance(value, dict) else enumerate(value)
                inner = {(name, str(at)): item for at, item in items}
            for place, item in inner.items():
                if isinstance(item, Node):
                    yield from item.nodes((*key, *place))


class Input(Node):
    model: InputPath
    """A folder or hub id, as path[@revision][+lora]."""
    parameters: Parameters = None


class Source(Input):
    layer_range: tuple[Annotated[int, Field(ge=0)], Annotated[int, Field(ge=0)]]
    """The first layer, and the one after the last."""


class Slice(Node):
    sources: list[Source] = Field(min_length=1)
    base_model: InputPath | None = None
    parameters: Parameters = None


class Module(Node):
    models: list[Input] | None = None
    slices: list[Slice] | None = None
    parameters: Parameters = None

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        forms = [name for name in ("models", "slices", "modules") if name in type(self).model_fields]
        if len(given := [name for name in forms if getattr(self, name)]) > 1:
            raise ValueError(f"{given[1]} cannot stand beside {given[0]}. Keep one of them.")
        if not given:
            raise ValueError(f"models is required, or else {' or '.join(forms[1:])}.")
        return self


class Filler(Node):
    kind: Literal["zero", "model_token"]
    model: InputPath | None = None
    token: str | None = None
    token_id: int | None = Field(None, ge=0)

    @model_validator(mode="after")
    def _names_one_row(self) -> Self:
        if self.kind == "model_token" and (self.model is None or (self.token is None) == (self.token_id is None)):
            raise ValueError("kind model_token takes a model, and either token or token_id.")
        return self


class Token(Node):
    source: InputPath | Filler | None = None
    force: bool = False


class Tokenizer(Node):
    source: str = "union"
    tokens: dict[str, Token] | None = None
    pad_to_multiple_of: int | None = Field(None, ge=1, le=65536)


class Recipe(Module):
    merge_method: Annotated[str, word()]
    """How the tensors are combined, such as linear, slerp or ties."""
    base_model: InputPath | None = None
    modules: dict[str, Module] | None = None
    dtype: DType | None = None
    out_dtype: DType | None = None
    tokenizer: Tokenizer | None = None
    tokenizer_source: str | None = None
    chat_template: str | None = None
    seed: int = Field(0, ge=0)
    """For random pruning. mergekit has no such key."""

    @model_validator(mode="after")
    def _has_one_tokenizer(self) -> Self:
        if self.tokenizer is not None and self.tokenizer_source is not None:
            raise ValueError("tokenizer_source is the older spelling of tokenizer.source. Keep one of them.")
        return self


def compose_recipe(source: RecipeSource, overrides: Sequence[str]) -> Document:
    document = Document(map_leaves(_plain, source)) if isinstance(source, Mapping) else read_document(Path(source))
    apply_overrides(document, [parse_override(line) for line in overrides])
    return document


def _plain(_: Key, leaf: Any) -> Any:
    """The model card holds the recipe as YAML, which has no paths and no NumPy numbers."""
    return str(leaf) if isinstance(leaf, Path) else leaf.item() if hasattr(leaf, "item") else leaf
