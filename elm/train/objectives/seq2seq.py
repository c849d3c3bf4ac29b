"""Supervised fine-tuning of an encoder-decoder: the mean negative log-likelihood of the target's tokens."""

from dataclasses import dataclass

import numpy as np
from jax import Array

from elm.data import Batch, Batches, RowEncoder
from elm.data.batches import bucket
from elm.data.tasks import TRANSLATIONS
from elm.models.seq2seq import Seq2Seq
from elm.ops.token_chunks import sum_tokens
from elm.train.objectives.base import (
    DeviceBatch,
    Loss,
    Objective,
    Prepared,
    Stage,
    Terms,
    empty_batch,
    inputs_of,
    token_loss,
)


@dataclass(frozen=True)
class Translation(Objective):
    loss: Loss | None = None
    """In place of the cross-entropy."""

    rows_per_example = 2

    @property
    def encoder(self) -> RowEncoder:
        return TRANSLATIONS

    def prepare(self, stage: Stage, batches: Batches, step: int) -> Prepared:
        batch, sides = batches[step], Batch()
        for side, prefix in enumerate(("", "target_")):
            length = bucket(np.count_nonzero(batch["segment_ids"][side::2], axis=1).max())
            sides |= {prefix + name: array[side::2, :length] for name, array in batch.items() if name != "trained"}
        sides["labels"] = sides["target_input_ids"]
        sides["target_input_ids"] = np.insert(sides["labels"][:, :-1], 0, stage.model.start_id, axis=1)
        return Prepared(sides)

    def largest_batch(self, stage: Stage) -> Batch:
        side = {name: array for name, array in empty_batch(stage.config).items() if name != "trained"}
        return side | {f"target_{name}": array for name, array in side.items()} | {"labels": side["input_ids"]}

    def weight(self, batch: DeviceBatch) -> Array:
        return (batch["target_segment_ids"] > 0).sum()

    def __call__(self, model: Seq2Seq, batch: DeviceBatch, remat: bool) -> Terms:
        hidden = model.decoder_states(inputs_of(batch), inputs_of(batch, "target_"), remat=remat)
        scored, layout = batch["target_segment_ids"] > 0, model.runtime.layout
        head = model.vocabulary_head()
        return Terms(sum_tokens(token_loss(self.loss), head, hidden, batch["labels"], scored, layout), {})
