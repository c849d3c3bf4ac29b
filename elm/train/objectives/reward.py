"""A reward model: the chosen sequence's share of a softmax over scores. For pairs that is Bradley-Terry's loss."""

import jax
import jax.numpy as jnp
from jax import Array

from elm.data import Batch, Batches, RowEncoder
from elm.data.preferences import RANKINGS
from elm.models.classifier import SequenceClassifier
from elm.train.objectives.base import DeviceBatch, Objective, Prepared, Stage, Terms, inputs_of, with_presence


class Ranking(Objective):
    rows_per_example = 2
    metrics = ("accuracy", "margin")

    @property
    def encoder(self) -> RowEncoder:
        return RANKINGS

    def prepare(self, stage: Stage, batches: Batches, step: int) -> Prepared:
        return Prepared(with_presence(batches[step], batches.width))

    def largest_batch(self, stage: Stage) -> Batch:
        return with_presence(super().largest_batch(stage), self.rows_per_example)

    def weight(self, batch: DeviceBatch) -> Array:
        return batch["present"][:, 0].sum()

    def __call__(self, model: SequenceClassifier, batch: DeviceBatch, remat: bool) -> Terms:
        present, tokens = batch["present"], inputs_of(batch)
        output = model.forward(tokens, remat=remat)
        scores = jnp.where(present, model.read_out(output.hidden, tokens).reshape(present.shape), -1e9)
        margin = scores[:, 0] - scores[:, 1:].max(1)
        losses, margin = (jnp.where(present[:, 0], x, 0) for x in (-jax.nn.log_softmax(scores)[:, 0], margin))
        return Terms(losses.sum(), {"accuracy": (margin > 0).sum(), "margin": margin.sum()}, output.balance_loss)
