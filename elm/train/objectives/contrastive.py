"""An embedder: each anchor's softmax over all the positives and negatives of its batch, by cosine similarity.

This is sentence-transformers' MultipleNegativesRankingLoss. A microbatch is always a whole `total_batch_size`.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from elm.data import Batch, Batches, RowEncoder
from elm.data.retrieval import TextStyle, pair_encoder
from elm.models.embedder import Embedder
from elm.models.pooling import Pooling, unit_length
from elm.train.objectives.base import DeviceBatch, Objective, Prepared, Stage, Terms, inputs_of, with_presence

_MEAN, _PLAIN = Pooling(("mean",), normalized=False), TextStyle()


@dataclass(frozen=True)
class Contrastive(Objective):
    temperature: float
    pooling: Pooling = _MEAN
    style: TextStyle = _PLAIN

    rows_per_example = 3
    metrics = ("accuracy",)

    @property
    def encoder(self) -> RowEncoder:
        return pair_encoder(self.style)

    def prepare(self, stage: Stage, batches: Batches, step: int) -> Prepared:
        return Prepared(with_presence(batches[step], batches.width))

    def largest_batch(self, stage: Stage) -> Batch:
        return with_presence(super().largest_batch(stage), self.rows_per_example)

    def weight(self, batch: DeviceBatch) -> Array:
        return batch["present"][:, 0].sum()

    def __call__(self, model: Embedder, batch: DeviceBatch, remat: bool) -> Terms:
        present, inputs = batch["present"], inputs_of(batch)
        output = model.forward(inputs, remat=remat)
        vectors = unit_length(self.pooling(model, output.hidden, inputs)).reshape(*present.shape, -1)
        # Positives come first, so anchor `i` matches candidate `i`. The product gathers them from all devices.
        candidates = vectors[:, 1:].swapaxes(0, 1).reshape(-1, vectors.shape[-1])
        scores = jnp.einsum("ad,cd->ac", vectors[:, 0], candidates, precision="highest") / self.temperature
        scores = jnp.where(present[:, 1:].T.reshape(-1), scores, -1e9)
        likelihood = jnp.where(present[:, 0], jnp.diagonal(jax.nn.log_softmax(scores)), 0).sum()
        right = present[:, 0] & (scores.argmax(1) == jnp.arange(len(scores)))
        return Terms(-likelihood, {"accuracy": right.sum()}, output.balance_loss)
