"""What the trainer asks of an objective. Its dataclass fields are its settings."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax import Array

from elm.config import TrainerConfig
from elm.data import SFT, Batch, Batches, RowEncoder
from elm.train.companions import Companions, DeviceBatch, inputs_of

__all__ = ["DeviceBatch", "Objective", "Prepared", "Stage", "Terms", "inputs_of"]


class Terms(NamedTuple):
    """Sums over one microbatch. The trainer adds up the microbatches of a step, and divides by the step's weight."""

    loss: Array
    metrics: dict[str, Array]


class Prepared(NamedTuple):
    batch: Batch
    """Each array has an entry for each row, or one for each example where a microbatch must keep its rows together."""
    metrics: Mapping[str, float] = {}
    """Means over the step's examples that are known before it runs."""


@dataclass(frozen=True)
class Stage:
    """What a step is prepared with. `model` holds the newest weights."""

    model: Any
    companions: Companions
    config: TrainerConfig


class Objective(ABC):
    rows_per_example = 1
    """The sequences of one example, for estimates of memory."""
    packs_step = False
    """Whether `prepare` packs the step's examples with `pack_step`."""

    @property
    def encoder(self) -> RowEncoder:
        return SFT

    @property
    def needs(self) -> tuple[str, ...]:
        """The fields of `Companions` that it reads."""
        return ()

    @property
    def prepares(self) -> bool:
        """Whether a step's rows are reworked on the host, which then needs all of them."""
        return type(self).prepare is not Objective.prepare

    def examples_per_step(self, sequences: int) -> int:
        return sequences

    def constants(self, stage: Stage) -> dict[str, Any]:
        """Arrays on the model's mesh that join the batch of every microbatch."""
        return {}

    def prepare(self, stage: Stage, batches: Batches, step: int) -> Prepared:
        """The work that needs no gradient. It must depend only on the step, the seed and the weights."""
        return Prepared(batches[step])

    @abstractmethod
    def weight(self, batch: DeviceBatch) -> Array:
        """How many things the loss is a mean over. Rows of padding count for nothing."""

    @abstractmethod
    def __call__(self, model: Any, batch: DeviceBatch, remat: bool) -> Terms: ...

    def report(self, means: Mapping[str, Any]) -> dict[str, float]:
        """The figures to log, from the means of `Terms`."""
        return {name: float(value) for name, value in means.items()}
