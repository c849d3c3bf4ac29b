"""Objectives over the trained tokens: supervised fine-tuning and distillation."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.nn import log_softmax
from jaxtyping import Array

from elm.data import Batch, Batches
from elm.models.transformer import CausalLM, VocabularyHead
from elm.ops.token_chunks import sum_tokens
from elm.train.auxiliary import DeviceBatch, head_on, inputs_of, map_rows
from elm.train.batch_source import Prepared
from elm.train.objectives.base import Loss, Objective, StepContext, Terms, token_loss


@dataclass(frozen=True)
class Sft(Objective):
    """The mean negative log-likelihood of the trained tokens."""

    loss: Loss | None = None
    """A custom loss that replaces the cross-entropy."""

    def __call__(self, model: CausalLM, batch: DeviceBatch, remat: bool) -> Terms:
        output = model.forward(inputs_of(batch), remat=remat)
        before, head, layout = jnp.roll(output.hidden, 1, axis=1), model.vocabulary_head(), model.runtime.layout
        loss = sum_tokens(token_loss(self.loss), head, before, batch["input_ids"], batch["trained"], layout)
        return Terms(loss, {}, output.balance_loss)


@dataclass(frozen=True)
class Distillation(Objective):
    """The divergence from a teacher's distribution at each trained token (Hinton et al., 2015)."""

    temperature: float
    alpha: float

    needs = ("teacher",)

    def constants(self, context: StepContext) -> dict[str, Any]:
        return {"teacher_head": head_on(context.model.runtime.layout, context.auxiliary.teacher)}

    def prepare(self, context: StepContext, batches: Batches, step: int) -> Prepared:
        """Add the teacher's hidden states, as its logits are too large to keep and are computed in chunks."""
        batch = batches[step]
        states = map_rows(_hidden_states, context.auxiliary.teacher, batch, context.config, packed=False)
        return Prepared(batch | {"teacher": states})

    def largest_batch(self, context: StepContext) -> Batch:
        batch, teacher = super().largest_batch(context), context.auxiliary.teacher
        shape = *batch["input_ids"].shape, teacher.description.spec.hidden_size
        return batch | {"teacher": np.zeros(shape, teacher.runtime.dtype)}

    def __call__(self, model: CausalLM, batch: DeviceBatch, remat: bool) -> Terms:
        output = model.forward(inputs_of(batch), remat=remat)
        heads = model.vocabulary_head(), batch["teacher_head"]
        student, teacher = (jnp.roll(hidden, 1, axis=1) for hidden in (output.hidden, batch["teacher"]))
        extras = teacher, batch["input_ids"]
        loss = sum_tokens(self._token_loss, heads, student, extras, batch["trained"], model.runtime.layout)
        return Terms(loss, {}, output.balance_loss)

    def _token_loss(
        self, heads: tuple[VocabularyHead, VocabularyHead], hidden: Array, extras: tuple[Array, Array]
    ) -> Array:
        states, targets = extras
        logits = heads[0](hidden)
        student, teacher = log_softmax(logits / self.temperature), log_softmax(heads[1](states) / self.temperature)
        divergence = self.temperature**2 * (jnp.exp(teacher) * (teacher - student)).sum(-1)
        if self.alpha == 1:
            return divergence
        likelihood = jnp.where(jnp.arange(logits.shape[-1]) == targets[..., None], log_softmax(logits), 0).sum(-1)
        return self.alpha * divergence - (1 - self.alpha) * likelihood


def _hidden_states(teacher: CausalLM, batch: DeviceBatch) -> Array:
    return teacher.forward(inputs_of(batch)).hidden.astype(teacher.runtime.dtype)
