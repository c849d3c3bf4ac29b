"""Kahneman-Tversky optimization (Ethayarajh et al., 2024), from replies that are each good or bad."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax.nn import sigmoid

from elm.data import Batch, Batches, RowEncoder, Tokens
from elm.data.batches import assemble
from elm.data.preferences import VERDICTS
from elm.models.causal_lm import CausalLM
from elm.models.log_probs import token_log_probs
from elm.train.companions import log_probs_of, map_rows
from elm.train.objectives.base import DeviceBatch, Prepared, Stage, Terms, inputs_of
from elm.train.objectives.sequences import SequenceObjective


@dataclass(frozen=True)
class Kto(SequenceObjective):
    beta: float
    desirable_weight: float
    undesirable_weight: float

    token_values = ("label", "kl")

    @property
    def encoder(self) -> RowEncoder:
        return VERDICTS

    @property
    def needs(self) -> tuple[str, ...]:
        return ("reference",)

    def prepare(self, stage: Stage, batches: Batches, step: int) -> Prepared:
        batch = batches[step]
        kl = self._estimate_kl(stage, batch)
        return Prepared(self.pack(stage, batch | {"kl": np.full_like(batch["label"], kl)}), {"kl": kl})

    def _estimate_kl(self, stage: Stage, batch: Batch) -> float:
        """Pair each prompt with the previous row's reply. This spans the step, so accumulation does not change it."""
        lengths = np.count_nonzero(batch["segment_ids"], axis=1)
        starts, count, limit = batch["trained"].argmax(1), np.count_nonzero(lengths), stage.config.sequence_length
        if count < 2:
            return 0.0
        rows: list[list[Tokens]] = [[] for _ in lengths]
        for row, other in enumerate(np.roll(np.arange(count), 1)):
            prompt, reply = (row, slice(starts[row])), (other, slice(starts[other], lengths[other]))
            joined = (np.append(batch[name][prompt], batch[name][reply])[:limit] for name in ("input_ids", "trained"))
            rows[row].append(Tokens(*joined))
        mismatched = self.pack(stage, assemble(rows, limit))
        policy = map_rows(log_probs_of, stage.model, mismatched, stage.config, packed=True)
        return max(0.0, float((policy - mismatched["reference"]).sum() / count))

    def __call__(self, model: CausalLM, batch: DeviceBatch, remat: bool) -> Terms:
        output = model.forward(inputs_of(batch), remat=remat)
        log_ratios = token_log_probs(model, output.hidden, batch["input_ids"], batch["trained"]) - batch["reference"]
        log_ratio, good = self.sums(batch, log_ratios)[:, 0], self.sums(batch, batch["label"])[:, 0] > 0
        sign = jnp.where(good, self.beta, -self.beta)
        weights = jnp.where(good, self.desirable_weight, self.undesirable_weight)
        losses = weights * sigmoid(sign * (self.means(batch, batch["kl"])[:, 0] - log_ratio))
        metrics = {"accuracy": self.total(batch, sign * log_ratio > 0), "margin": self.total(batch, sign * log_ratio)}
        return Terms(self.total(batch, losses), metrics, output.balance_loss)
