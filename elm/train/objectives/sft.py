"""Supervised fine-tuning: the mean negative log-likelihood of the trained tokens."""

from jax import Array

from elm.models.causal_lm import CausalLM
from elm.models.log_probs import total_log_prob
from elm.train.objectives.base import DeviceBatch, Objective, Terms, inputs_of


class Sft(Objective):
    def weight(self, batch: DeviceBatch) -> Array:
        return batch["trained"].sum()

    def __call__(self, model: CausalLM, batch: DeviceBatch, remat: bool) -> Terms:
        output = model.forward(inputs_of(batch), remat=remat)
        likelihood = total_log_prob(model, output.hidden, batch["input_ids"], batch["trained"])
        return Terms(output.balance_loss * self.weight(batch) - likelihood, {})
