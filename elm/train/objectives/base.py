"""The interface between the trainer and an objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jaxtyping import Array

from elm.config import TrainerConfig
from elm.data import Batch, Batches, RowEncoder
from elm.data.batches import assemble
from elm.data.encoders import SFT
from elm.models.base import Model
from elm.models.description import Description
from elm.models.transformer import log_prob
from elm.ops.token_chunks import TokenFunction
from elm.train.auxiliary import AuxiliaryModels, DeviceBatch
from elm.train.batch_source import BatchSource, DatasetSource, Prepared
from elm.train.microbatches import has_balance_loss

CONFUSION = "confusion"
"""The key of the confusion matrix in `Terms.metrics`. It is not logged."""
EXAMPLE = "example"
"""The key, in a batch and in `Terms.examples`, of each example's number in its step. It is 0 for padding."""
Loss = Callable[[Array, Array], Array]
"""A user's loss for each item, which replaces the objective's own."""


class Terms(NamedTuple):
    """Sums over one microbatch. The trainer adds up the microbatches of a step, and divides by the step's weight."""

    loss: Array
    metrics: dict[str, Array]
    balance_loss: Array | float = 0.0
    """The forward pass's load-balancing loss, which is a mean. `Objective.with_aux_loss` weights it."""
    examples: Mapping[str, Array] = {}
    """The metrics of each example, with its `EXAMPLE`, if the batch has those numbers."""


@dataclass(frozen=True)
class StepContext:
    """What an objective needs to prepare a batch. `model` holds the newest weights."""

    model: Model
    auxiliary: AuxiliaryModels
    config: TrainerConfig
    numbers_examples: bool = False
    """Whether batches get `EXAMPLE`, so that `elm eval` can keep each example's metrics."""


def empty_batch(config: TrainerConfig, rows_per_example: int = 1, packed: int = 1, floats: Iterable[str] = ()) -> Batch:
    """Return one step's batch of zeros. A row holds `packed` sequences, and `floats` name more per-token arrays."""
    rows = config.total_batch_size * config.gradient_accumulation_steps * rows_per_example
    batch = assemble([[]] * rows, packed * config.sequence_length)
    return batch | {name: np.zeros(batch["input_ids"].shape, np.float32) for name in floats}


def for_each_token(loss: Loss, logits: Array, labels: Array) -> Array:
    """Apply a user's loss, which takes a single axis of tokens."""
    return loss(logits.reshape(-1, logits.shape[-1]), labels.ravel()).reshape(labels.shape)


def token_loss(loss: Loss | None) -> TokenFunction:
    """Return the loss from `lm_head`, hidden states and labels. By default it is the cross-entropy."""
    if loss is None:
        return lambda head, hidden, labels: -log_prob(head, hidden, labels)
    return lambda head, hidden, labels: for_each_token(loss, head(hidden), labels)


class Objective(ABC):
    """A loss, with the rows that it reads and the metrics that it logs. Its dataclass fields are its settings."""

    rows_per_example = 1
    """The number of sequences in one example, for memory estimates."""
    packs_step = False
    """Whether `prepare` packs the step's examples with `pack_step`."""
    has_confusion = False
    metrics: ClassVar[tuple[str, ...]] = ()
    """The evaluation metrics, other than the loss, that `keep_best` may name."""

    @property
    def encoder(self) -> RowEncoder:
        return SFT

    @property
    def needs(self) -> tuple[str, ...]:
        """The fields of `AuxiliaryModels` that it reads."""
        return ()

    @property
    def prepares(self) -> bool:
        """Whether a step's rows are reworked on the host, which then needs all of them."""
        return type(self).prepare is not Objective.prepare

    def labels(self, description: Description) -> tuple[str, ...]:
        """Return the head's labels, as far as they are known before the data are read."""
        return description.labels

    def examples_per_step(self, sequences: int) -> int:
        return sequences

    def constants(self, context: StepContext) -> dict[str, Any]:
        """Return arrays on the model's mesh that are added to every microbatch."""
        return {}

    def source(self, context: StepContext, batches: Batches) -> BatchSource:
        return DatasetSource(batches, partial(self.prepare, context))

    def prepare(self, context: StepContext, batches: Batches, step: int) -> Prepared:
        """Do the work that needs no gradient. It must depend only on the step, the seed and the weights."""
        return Prepared(batches[step])

    def largest_batch(self, context: StepContext) -> Batch:
        """Return zeros in the largest shapes that `prepare` can give, to compile a step without running a model."""
        return empty_batch(context.config, self.rows_per_example)

    def weight(self, batch: DeviceBatch) -> Array:
        """Return the loss's denominator, in which padding does not count. By default it counts trained tokens."""
        return batch["trained"].sum()

    @abstractmethod
    def __call__(self, model: Any, batch: DeviceBatch, remat: bool) -> Terms:
        """Return the sums over one microbatch. `model` is of the task's class, and `remat` recomputes activations."""

    def with_aux_loss(
        self, model: Model, batch: DeviceBatch, config: TrainerConfig, *, remat: bool = False, adds: bool = True
    ) -> Terms:
        """Return the terms, with the metric `aux_loss` if the model has one. With `adds`, the loss includes it."""
        loss, metrics, balance_loss, examples = self(model, batch, remat)
        if not has_balance_loss(model, config):
            return Terms(loss, metrics, examples=examples)
        total = balance_loss * self.weight(batch)
        loss = loss + config.router_aux_loss_coef * total if adds else loss
        return Terms(loss, metrics | {"aux_loss": total}, examples=examples)

    def loss_arguments(self, description: Description, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return dummy arguments for a user's loss: the logits and the labels of `count` items."""
        width = len(description.labels) or description.spec.vocab_size
        logits = np.random.default_rng(0).standard_normal((count, width), np.float32)
        return logits, np.arange(count, dtype=np.int32) % width

    def score_outputs(self, context: StepContext, batches: Batches) -> dict[str, float]:
        """Return the evaluation metrics that are not means of `Terms`, such as those of generated text."""
        return {}

    def report(self, means: Mapping[str, Any]) -> dict[str, float]:
        """Return the metrics to log, from the means of `Terms`."""
        return {name: float(value) for name, value in means.items() if name != CONFUSION}


class GroupObjective(Objective):
    """A mean over examples of several sequences each. The batch's `present` [examples, width] marks the real ones."""

    def prepare(self, context: StepContext, batches: Batches, step: int) -> Prepared:
        batch = _with_presence(batches[step], batches.width)
        numbers = np.arange(1, len(batch["present"]) + 1, dtype=np.float32)
        return Prepared(batch | {EXAMPLE: numbers} if context.numbers_examples else batch)

    def largest_batch(self, context: StepContext) -> Batch:
        return _with_presence(super().largest_batch(context), self.rows_per_example)

    def weight(self, batch: DeviceBatch) -> Array:
        return batch["present"][:, 0].sum()


def _with_presence(batch: Batch, width: int) -> Batch:
    return batch | {"present": batch["segment_ids"].any(1).reshape(-1, width)}


def unpadded(batch: Batch) -> list[list[int]]:
    """Return the token ids of each row."""
    return [ids[real > 0].tolist() for ids, real in zip(batch["input_ids"], batch["segment_ids"], strict=True)]
