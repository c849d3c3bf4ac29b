"""Question answering: the mean of the cross-entropies of an answer's first and last token, in each window."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from elm.data import Batch, Batches, RowEncoder
from elm.data.questions import QUESTIONS
from elm.models.token_heads import QuestionAnswerer
from elm.train.objectives.base import DeviceBatch, Objective, Prepared, Stage, Terms, inputs_of
from elm.train.objectives.classification import with_row_values


class Answering(Objective):
    metrics = ("accuracy",)

    @property
    def encoder(self) -> RowEncoder:
        return QUESTIONS

    def prepare(self, stage: Stage, batches: Batches, step: int) -> Prepared:
        examples = batches.values(step)
        spans = np.array([values["span"] for values in examples], np.int32)
        return Prepared(with_row_values(stage, batches[step], examples, span=spans))

    def largest_batch(self, stage: Stage) -> Batch:
        return with_row_values(stage, super().largest_batch(stage), [], span=np.zeros((0, 2), np.int32))

    def weight(self, batch: DeviceBatch) -> Array:
        return batch["segment_ids"].any(1).sum()

    def __call__(self, model: QuestionAnswerer, batch: DeviceBatch, remat: bool) -> Terms:
        inputs, span, real = inputs_of(batch), batch["span"], batch["segment_ids"] > 0
        logits = model.read_out(model.forward(inputs, remat=remat).hidden, inputs)
        # Padding takes no share of the softmax, so the loss does not depend on the batch's length.
        logits = jnp.where(real[..., None], logits, -1e9)
        log_probs = jnp.take_along_axis(jax.nn.log_softmax(logits, axis=1), span[:, None], 1).mean((1, 2))
        right = real.any(1) & (logits.argmax(1) == span).all(1)
        return Terms(-jnp.where(real.any(1), log_probs, 0).sum(), {"accuracy": right.sum()})
