"""The schema of a merge file, which is mergekit's, and the lookup of its parameters for each tensor."""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from elm.config.compose import apply_overrides, parse_override
from elm.config.document import Document, Key, dotted, map_leaves
from elm.config.schema.base import InputPath, word
from elm.config.yaml_file import read_document
from elm.errors import ConfigError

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

REQUIRED: Any = object()
"""Marks a parameter that has no default."""


class Node(BaseModel):
    """Published files hold keys that mergekit ignores, so `advise` checks the unknown ones."""

    model_config = ConfigDict(extra="allow", frozen=True, use_attribute_docstrings=True)

    def nodes(self, key: Key = ()) -> Iterator[tuple[Key, "Node"]]:
        """Yield this node and all nodes inside it."""
        yield key, self
        for name in type(self).model_fields:
            value = getattr(self, name)
            inner: dict[Key, Any] = {(name,): value}
            if isinstance(value, dict | list):
                items = value.items() if isinstance(value, dict) else enumerate(value)
                inner = {(name, str(index)): item for index, item in items}
            for place, item in inner.items():
                if isinstance(item, Node):
                    yield from item.nodes((*key, *place))


class Input(Node):
    model: InputPath
    """A folder or hub id, as path[@revision][+lora]."""
    parameters: Parameters = None


class SliceSource(Input):
    layer_range: tuple[Annotated[int, Field(ge=0)], Annotated[int, Field(ge=0)]]
    """The first layer, and the one after the last."""


class Slice(Node):
    sources: list[SliceSource] = Field(min_length=1)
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
    """The seed for random pruning. mergekit has no such key."""

    @model_validator(mode="after")
    def _has_one_tokenizer(self) -> Self:
        if self.tokenizer is not None and self.tokenizer_source is not None:
            raise ValueError("tokenizer_source is the older name of tokenizer.source. Keep one of them.")
        return self


def compose_recipe(source: RecipeSource, overrides: Sequence[str]) -> Document:
    document = Document(map_leaves(_plain, source)) if isinstance(source, Mapping) else read_document(Path(source))
    apply_overrides(document, [parse_override(line) for line in overrides])
    return document


def _plain(_: Key, leaf: object) -> object:
    """The model card holds the recipe as YAML, which has no paths and no NumPy numbers."""
    return str(leaf) if isinstance(leaf, Path) else leaf.item() if hasattr(leaf, "item") else leaf


@dataclass
class Entry:
    key: Key
    filter: str | None
    values: list[float]
    used: bool = False

    def matches(self, tensor: str) -> bool:
        return self.filter in (None, "*") or str(self.filter) in tensor

    def at(self, position: float) -> float:
        place = position * (len(self.values) - 1)
        below, share = int(place), place - int(place)
        low, high = self.values[below], self.values[min(below + 1, len(self.values) - 1)]
        return low if isinstance(low, bool) else (1 - share) * low + share * high


class Level:
    """One `parameters:` mapping. It remembers which of its entries ever decided a value."""

    def __init__(self, owner: Key, given: Mapping[str, Any] | None, known: Sequence[str]) -> None:
        self.key = (*owner, "parameters")
        for name in given or {}:
            # Inside braces, `weight: 0,5` is a weight of 0 and a key 5, and `weight:0.5` is one key.
            if name.isdecimal():
                raise ConfigError(f"has a decimal comma before {name}. Write a point.", dotted(self.key))
            if ":" in name:
                raise ConfigError(f"needs a space after the colon of `{name[:60]}`.", dotted(self.key))
        self.given = {name: value for name, value in (given or {}).items() if value is not None}
        self.settings = {name: _entries((*self.key, name), self.given[name]) for name in known if name in self.given}


def resolve(
    defaults: Mapping[str, Any], levels: Sequence[Level], tensor: str, position: float
) -> tuple[dict[str, Any], dict[str, Key]]:
    """Return each parameter's value, from the first level that has one for this tensor, and the key that gave it."""
    values, keys = {}, {}
    for name, default in defaults.items():
        entries = (entry for level in levels for entry in level.settings.get(name, ()) if entry.matches(tensor))
        if entry := next(entries, None):
            entry.used = True
            values[name], keys[name] = entry.at(position), entry.key
        elif default is REQUIRED:
            has_filters = any(name in level.settings for level in levels)
            hint = "Add a last entry with no filter." if has_filters else "The method has no default for it."
            raise ConfigError(f"has no value for {tensor}. {hint}", dotted((*levels[0].key, name)))
        else:
            values[name], keys[name] = default, (*levels[0].key, name)
    return values, keys


def _entries(key: Key, setting: object) -> list[Entry]:
    if isinstance(setting, dict):
        return [_entry(key, setting)]
    if isinstance(setting, list) and any(isinstance(item, dict) for item in setting):
        return [_entry((*key, str(index)), item) for index, item in enumerate(setting)]
    return [Entry(key, None, _gradient(key, setting))]


def _entry(key: Key, item: object) -> Entry:
    if not isinstance(item, dict) or "value" not in item:
        raise ConfigError("needs a `value`, as in {filter: mlp, value: 0.5}.", dotted(key))
    if unknown := sorted(set(item) - {"filter", "value"}):
        raise ConfigError("is not a key of an entry, which has `filter` and `value`.", dotted((*key, unknown[0])))
    if not isinstance(text := item.get("filter"), str | None):
        raise ConfigError("must be one piece of text. Put it in quotes.", dotted((*key, "filter")))
    return Entry(key, text, _gradient((*key, "value"), item["value"]))


def _gradient(key: Key, value: object) -> list[float]:
    if value == []:
        raise ConfigError("must not be empty.", dotted(key))
    return [_number(key, item) for item in (value if isinstance(value, list) else [value])]


def _number(key: Key, value: Any) -> float:
    if isinstance(value, bool):
        return value
    if isinstance(value, str) and re.fullmatch(r"0[0-7]{1,20}", value):
        return int(value, 8)  # As YAML 1.1 has it.
    try:
        if math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    hint = " Write the decimal comma as a point." if re.fullmatch(r"-?\d+,\d+", str(value)) else ""
    raise ConfigError(f"takes a number, true or false, not `{str(value)[:60]}`.{hint}", dotted(key))
