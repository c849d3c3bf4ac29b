"""Supervised fine-tuning: the mean negative log-likelihood of the trained tokens."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from elm.models.causal_lm import CausalLM
from elm.ops.token_chunks import sum_tokens
from elm.train.objectives.base import DeviceBatch, Loss, Objective, Terms, inputs_of, token_loss


@dataclass(frozen=True)
class Sft(Objective):
    loss: Loss | None = None
    """In place of the cross-entropy."""

    def weight(self, batch: DeviceBatch) -> Array:
        return batch["trained"].sum()

    def __call__(self, model: CausalLM, batch: DeviceBatch, remat: bool) -> Terms:
        output = model.forward(inputs_of(batch), remat=remat)
        before, head = jnp.roll(output.hidden, 1, axis=1), model.vocabulary_head()
        loss = sum_tokens(
            token_loss(self.loss), head, before, batch["input_ids"], batch["trained"], model.runtime.layout
        )
        return Terms(loss, {}, output.balance_loss)
