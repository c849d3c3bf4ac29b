"""Objectives that learn from judged replies: DPO, ORPO and KTO."""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax.nn import log_sigmoid, sigmoid
from jaxtyping import Array

from elm.data import Batch, Batches
from elm.data.batches import assemble
from elm.data.preferences import PAIRS, VERDICTS
from elm.data.tokens import Tokens
from elm.errors import ConfigError
from elm.models.description import Description
from elm.models.transformer import CausalLM, token_log_probs
from elm.train.auxiliary import DeviceBatch, inputs_of, log_probs_of, map_rows
from elm.train.batch_source import Prepared
from elm.train.microbatches import pack_step, per_sequence
from elm.train.objectives.base import EXAMPLE, Loss, Objective, StepContext, Terms, empty_batch


class SequenceObjective(Objective):
    """A mean over examples, which are packed anew in each step."""

    packs_step = True
    metrics = ("accuracy", "margin")
    token_values: ClassVar[tuple[str, ...]] = ()
    """The per-token arrays that `prepare` adds, other than the reference's log-probabilities."""

    def largest_batch(self, context: StepContext) -> Batch:
        floats = (*self.token_values, *(need for need in self.needs if need == "reference"))
        return empty_batch(context.config, packed=self.rows_per_example, floats=floats)

    def pack(self, context: StepContext, batch: Batch) -> Batch:
        """Pack the step, and add the reference's log-probability of each trained token if there is a reference."""
        if context.numbers_examples:
            numbers = np.arange(len(batch["input_ids"]), dtype=np.float32) // self.rows_per_example + 1
            batch = batch | {EXAMPLE: numbers}
        batch = pack_step(batch, self.rows_per_example, context.config, context.model)
        if "reference" in self.needs:
            batch["reference"] = map_rows(log_probs_of, context.auxiliary.reference, batch, context.config, packed=True)
        return batch

    def sums(self, batch: DeviceBatch, values: Array) -> Array:
        """Sum over each sequence's trained tokens, into the shape [examples, sequences]."""
        return per_sequence(jnp.where(batch["trained"], values, 0), batch["segment_ids"], self.rows_per_example)

    def means(self, batch: DeviceBatch, values: Array) -> Array:
        return self.sums(batch, values) / self.sums(batch, batch["trained"]).clip(1)

    def total(self, batch: DeviceBatch, values: Array) -> Array:
        """Sum one value for each example, without the padding."""
        return jnp.where(self.sums(batch, batch["trained"])[:, 0] > 0, values, 0.0).sum()

    def weight(self, batch: DeviceBatch) -> Array:
        return self.total(batch, jnp.ones(()))

    def terms(self, batch: DeviceBatch, losses: Array, values: dict[str, Array], balance_loss: Array | float) -> Terms:
        """Sum each example's loss and metrics."""
        metrics = {name: self.total(batch, value) for name, value in values.items()}
        examples = {}
        if EXAMPLE in batch:
            examples = {EXAMPLE: self.means(batch, batch[EXAMPLE])[:, 0].round(), **values, "loss": losses}
        return Terms(self.total(batch, losses), metrics, balance_loss, examples)

    def compare(self, rewards: Array) -> dict[str, Array]:
        """Return the metrics of pairs, from the rewards of the chosen and the rejected replies."""
        chosen, rejected = rewards.T
        return {
            "accuracy": chosen > rejected,
            "margin": chosen - rejected,
            "chosen_reward": chosen,
            "rejected_reward": rejected,
        }


@dataclass(frozen=True)
class Dpo(SequenceObjective):
    """Direct preference optimization (Rafailov et al., 2023), with the losses of IPO and SimPO."""

    beta: float
    loss_type: str
    label_smoothing: float = 0.0
    simpo_gamma: float = 0.0
    loss: Loss | None = None
    """A custom loss, from the chosen and the rejected rewards."""

    encoder = PAIRS
    rows_per_example = 2

    @property
    def needs(self) -> tuple[str, ...]:
        return () if self.loss_type == "simpo" else ("reference",)

    def prepare(self, context: StepContext, batches: Batches, step: int) -> Prepared:
        return Prepared(self.pack(context, batches[step]))

    def loss_arguments(self, description: Description, count: int) -> tuple[np.ndarray, np.ndarray]:
        if self.label_smoothing or self.loss_type == "ipo":
            raise ConfigError("objective replaces the loss, so remove trainer.label_smoothing and loss_type ipo.")
        random = np.random.default_rng(0)
        return random.standard_normal(count, np.float32), random.standard_normal(count, np.float32)

    def __call__(self, model: CausalLM, batch: DeviceBatch, remat: bool) -> Terms:
        output = model.forward(inputs_of(batch), remat=remat)
        log_probs = token_log_probs(model, output.hidden, batch["input_ids"], batch["trained"])
        log_ratios = log_probs - batch.get("reference", 0)
        rewards = self.beta * (self.sums if self.loss_type == "sigmoid" else self.means)(batch, log_ratios)
        margin = rewards[:, 0] - rewards[:, 1] - self.simpo_gamma
        if self.loss is not None:
            losses = self.loss(rewards[:, 0] - self.simpo_gamma, rewards[:, 1])
        elif self.loss_type == "ipo":
            losses = ((margin - 0.5) / self.beta) ** 2
        else:
            losses = -(1 - self.label_smoothing) * log_sigmoid(margin) - self.label_smoothing * log_sigmoid(-margin)
        return self.terms(batch, losses, self.compare(rewards), output.balance_loss)


@dataclass(frozen=True)
class Orpo(SequenceObjective):
    """Odds-ratio preference optimization (Hong et al., 2024). It needs no reference model."""

    beta: float

    encoder = PAIRS
    rows_per_example = 2
    token_values = ("shares",)

    def prepare(self, context: StepContext, batches: Batches, step: int) -> Prepared:
        """As in TRL, the likelihood is a mean over all tokens of the step's chosen sequences, prompts included."""
        batch = batches[step]
        in_nll = batch["positions"] > 0
        in_nll[1::2] = False
        shares = in_nll * np.float32(in_nll.any(1).sum() / in_nll.sum())
        return Prepared(self.pack(context, batch | {"shares": shares}))

    def __call__(self, model: CausalLM, batch: DeviceBatch, remat: bool) -> Terms:
        output = model.forward(inputs_of(batch), remat=remat)
        log_probs = token_log_probs(model, output.hidden, batch["input_ids"], batch["trained"] | (batch["shares"] > 0))
        means = self.means(batch, log_probs)
        log_odds = means - jnp.log(-jnp.expm1(means.clip(max=-1e-7)))
        nll = -(log_probs * batch["shares"]).sum()
        losses = -self.beta * log_sigmoid(log_odds[:, 0] - log_odds[:, 1])
        terms = self.terms(batch, losses, self.compare(self.beta * means), output.balance_loss)
        # The likelihood is the whole step's, so an example has no loss of its own.
        examples = {name: values for name, values in terms.examples.items() if name != "loss"}
        return Terms(nll + terms.loss, terms.metrics | {"nll": nll}, output.balance_loss, examples)


@dataclass(frozen=True)
class Kto(SequenceObjective):
    """Kahneman-Tversky optimization (Ethayarajh et al., 2024), from replies that are each good or bad."""

    beta: float
    desirable_weight: float
    undesirable_weight: float

    encoder = VERDICTS
    needs = ("reference",)
    token_values = ("label", "kl")

    def prepare(self, context: StepContext, batches: Batches, step: int) -> Prepared:
        batch = batches[step]
        kl = self._estimate_kl(context, batch)
        return Prepared(self.pack(context, batch | {"kl": np.full_like(batch["label"], kl)}), {"kl": kl})

    def _estimate_kl(self, context: StepContext, batch: Batch) -> float:
        """Pair each prompt with the previous row's reply. This spans the step, so accumulation does not change it."""
        lengths = np.count_nonzero(batch["segment_ids"], axis=1)
        starts, count, limit = batch["trained"].argmax(1), np.count_nonzero(lengths), context.config.sequence_length
        if count < 2:
            return 0.0
        rows: list[list[Tokens]] = [[] for _ in lengths]
        for row, other in enumerate(np.roll(np.arange(count), 1)):
            prompt, reply = (row, slice(starts[row])), (other, slice(starts[other], lengths[other]))
            joined = (np.append(batch[name][prompt], batch[name][reply])[:limit] for name in ("input_ids", "trained"))
            rows[row].append(Tokens(*joined))
        mismatched = self.pack(context, assemble(rows, limit))
        policy = map_rows(log_probs_of, context.model, mismatched, context.config, packed=True)
        return max(0.0, float((policy - mismatched["reference"]).sum() / count))

    def __call__(self, model: CausalLM, batch: DeviceBatch, remat: bool) -> Terms:
        output = model.forward(inputs_of(batch), remat=remat)
        log_ratios = token_log_probs(model, output.hidden, batch["input_ids"], batch["trained"]) - batch["reference"]
        log_ratio, good = self.sums(batch, log_ratios)[:, 0], self.sums(batch, batch["label"])[:, 0] > 0
        sign = jnp.where(good, self.beta, -self.beta)
        weights = jnp.where(good, self.desirable_weight, self.undesirable_weight)
        losses = weights * sigmoid(sign * (self.means(batch, batch["kl"])[:, 0] - log_ratio))
        values = {"accuracy": sign * log_ratio > 0, "margin": sign * log_ratio}
        return self.terms(batch, losses, values, output.balance_loss)
