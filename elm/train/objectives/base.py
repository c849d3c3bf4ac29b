"""What the trainer asks of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from jax import Array

from elm.models.base import Tokens

DeviceBatch = Mapping[str, Array]


class Terms(NamedTuple):
    """Sums over one pass. The trainer adds up the passes of a step, and divides by the step's weight."""

    loss: Array
    metrics: dict[str, Array]


class Objective(ABC):
    rows_per_example = 1
    """Adjacent rows that a pass must not separate."""

    @abstractmethod
    def weight(self, batch: DeviceBatch) -> Array:
        """How many things the loss is a mean over. Rows of padding count for nothing."""

    @abstractmethod
    def __call__(self, model: Any, batch: DeviceBatch, remat: bool) -> Terms: ...


def tokens_of(batch: DeviceBatch) -> Tokens:
    return Tokens(batch["input_ids"], batch["positions"], batch["segment_ids"])
