"""Odds-ratio preference optimization (Hong et al., 2024). It needs no reference."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax.nn import log_sigmoid

from elm.data import Batches, RowEncoder
from elm.data.preferences import PAIRS
from elm.models.causal_lm import CausalLM
from elm.models.log_probs import token_log_probs
from elm.train.objectives.base import DeviceBatch, Prepared, Stage, Terms, inputs_of
from elm.train.objectives.sequences import SequenceObjective


@dataclass(frozen=True)
class Orpo(SequenceObjective):
    beta: float

    rows_per_example = 2
    token_values = ("shares",)

    @property
    def encoder(self) -> RowEncoder:
        return PAIRS

    def prepare(self, stage: Stage, batches: Batches, step: int) -> Prepared:
        """As in TRL, the likelihood is a mean over all tokens of the step's chosen sequences, prompts included."""
        batch = batches[step]
        in_nll = batch["positions"] > 0
        in_nll[1::2] = False
        shares = in_nll * np.float32(in_nll.any(1).sum() / in_nll.sum())
        return Prepared(self.pack(stage, batch | {"shares": shares}))

    def __call__(self, model: CausalLM, batch: DeviceBatch, remat: bool) -> Terms:
        output = model.forward(inputs_of(batch), remat=remat)
        log_probs = token_log_probs(model, output.hidden, batch["input_ids"], batch["trained"] | (batch["shares"] > 0))
        means = self.means(batch, log_probs)
        log_odds = means - jnp.log(-jnp.expm1(means.clip(max=-1e-7)))
        nll = -(log_probs * batch["shares"]).sum()
        losses = -self.beta * log_sigmoid(log_odds[:, 0] - log_odds[:, 1])
        metrics = self.compare(batch, self.beta * means) | {"nll": nll}
        return Terms(nll + self.total(batch, losses), metrics, output.balance_loss)
