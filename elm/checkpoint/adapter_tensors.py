"""The names of an adapter's tensors in PEFT's format, and the layout of the experts' factors."""

import re
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from elm.checkpoint.source import TensorSource
from elm.models.description import Description
from elm.models.parameters import Part
from elm.models.rules import Split

PREFIX = "base_model.model."
MAGNITUDE = "lora_magnitude_vector"
TOKEN_ROWS = "token_adapter.trainable_tokens_delta"
# The tensors that an adapter adds. Any other replaces a weight of the base.
ADDED = re.compile(rf".*\.(lora_[AB]\.weight|lora_embedding_[AB]|{MAGNITUDE}|{re.escape(TOKEN_ROWS)})")
_WRAPPED = re.compile(r"(\.token_adapter)?\.base_layer(?=\.)")


def factor_name(path: str, half: str) -> str:
    return f"{PREFIX}{path}.lora_{half}.weight"


def table_factor_name(path: str, half: str) -> str:
    """A table's A is elm's `b` transposed, and its B is elm's `a`."""
    return f"{PREFIX}{path}.lora_embedding_{half}"


def fused_factor_name(experts: str, depth: int, half: str) -> str:
    """PEFT wraps the experts' module once for each adapted parameter, the last one outermost."""
    return factor_name(experts + ".base_layer" * depth, half)


def name_in_base(stored: str) -> str:
    return _WRAPPED.sub("", stored.removeprefix(PREFIX))


def token_indices(config: dict[str, Any]) -> dict[str | None, list[int]]:
    """By the ending of a module's path, or with None for the token table."""
    indices = config.get("trainable_token_indices") or {}
    return indices if isinstance(indices, dict) else {None: indices}


def table_rows_in(adapter: TensorSource, description: Description) -> int:
    """Of the whole token table that it holds, or 0."""
    table = f"{description.hugging_face_path('embedding')}.weight"
    return next((info.shape[0] for name, info in adapter.tensors.items() if name_in_base(name) == table), 0)


@dataclass(frozen=True)
class FusedLayout:
    """Where a projection's factors lie in PEFT's: an A of [experts * rank, in], and a B of [out, rank * experts]."""

    rows: Split
    """The projection's share of the outputs."""
    swapped: bool

    @classmethod
    def of(cls, description: Description, part: Part) -> Self:
        family, name = description.family, f"{part.name}.weight"
        rule = family.alternatives()[name] or family.rules[name]
        rows = next((each for each in rule.transforms if isinstance(each, Split)), Split(0, 1))
        return cls(rows, family.swaps_expert_factors)

    def own_rows(self, outputs: int) -> slice:
        return self.rows.stored_index((slice(0, outputs),), (outputs,))[0]

    def shapes(self, experts: int, outputs: int, inputs: int, rank: int) -> tuple[tuple[int, int], tuple[int, int]]:
        sizes = inputs, outputs * self.rows.parts
        of_a, of_b = reversed(sizes) if self.swapped else sizes
        return (experts * rank, of_a), (of_b, rank * experts)

    def fuse(self, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From [experts, rank, in] and [experts, out, rank]."""
        if self.swapped:
            a, b = b.swapaxes(1, 2), a.swapaxes(1, 2)
        return a.reshape(-1, a.shape[2]), b.transpose(1, 2, 0).reshape(b.shape[1], -1)

    def split(self, a: np.ndarray, b: np.ndarray, experts: int) -> tuple[np.ndarray, np.ndarray]:
        a, b = a.reshape(experts, -1, a.shape[1]), b.reshape(len(b), -1, experts).transpose(2, 0, 1)
        return (b.swapaxes(1, 2), a.swapaxes(1, 2)) if self.swapped else (a, b)
