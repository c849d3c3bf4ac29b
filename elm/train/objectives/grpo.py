"""Group relative policy optimization (Shao et al., 2024), with the losses of DAPO, Dr. GRPO and GSPO."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from elm.config.schema.rewards import RewardConfig
from elm.data import Batch, Batches, RowEncoder, Tokens
from elm.data.batches import assemble
from elm.data.encoders import prompt_encoder
from elm.models.transformer import CausalLM, VocabularyHead, log_prob
from elm.ops.token_chunks import map_tokens
from elm.rewards.scoring import SampledAnswer
from elm.train.auxiliary import DeviceBatch, inputs_of, map_rows
from elm.train.batch_source import BatchSource, DatasetSource, Prepared
from elm.train.microbatches import pack_step, per_sequence
from elm.train.objectives.base import Objective, StepContext, Terms, empty_batch, unpadded
from elm.train.rewards import total_rewards


class Rollouts(NamedTuple):
    """A step's prompts, with a group of answers for each and their rewards."""

    prompts: list[list[int]]
    answers: list[SampledAnswer]
    rewards: np.ndarray
    metrics: dict[str, float]


class RolloutSource(DatasetSource):
    """Samples and scores answers to each step's prompts, with the newest weights and the step's own seeds."""

    latest: Rollouts

    def __init__(
        self, context: StepContext, batches: Batches, group: int, to_batch: Callable[[Rollouts], Prepared]
    ) -> None:
        super().__init__(batches, self._sample)
        self._context, self._group, self._to_batch = context, group, to_batch

    def _sample(self, batches: Batches, step: int) -> Prepared:
        context, prompts = self._context, list(filter(None, unpadded(batches[step])))
        seeds = np.random.SeedSequence([context.config.seed, step]).generate_state(len(prompts)).tolist()
        assert context.auxiliary.rollout is not None and context.auxiliary.rewards is not None
        answers = context.auxiliary.rollout(context.model, prompts, seeds)
        rows = [row for row in batches.values(step) for _ in range(self._group)]
        self.latest = Rollouts(prompts, answers, *total_rewards(context.auxiliary.rewards, rows, answers))
        return self._to_batch(self.latest)


@dataclass(frozen=True)
class Grpo(Objective):
    beta: float
    num_generations: int
    max_completion_length: int
    temperature: float
    rewards: tuple[RewardConfig, ...]
    loss_type: str
    num_iterations: int
    epsilon: float
    epsilon_high: float | None
    scale_rewards: str
    mask_truncated_completions: bool

    packs_step = prepares = True
    metrics = ("reward",)

    @property
    def encoder(self) -> RowEncoder:
        columns = tuple(column for reward in self.rewards for column in reward.columns)
        return prompt_encoder(self.max_completion_length, columns)

    @property
    def needs(self) -> tuple[str, ...]:
        return ("rollout", "rewards", "reference") if self.beta else ("rollout", "rewards")

    def examples_per_step(self, sequences: int) -> int:
        return sequences // self.num_generations

    def source(self, context: StepContext, batches: Batches) -> BatchSource:
        return RolloutSource(context, batches, self.num_generations, partial(self._to_batch, context))

    def _to_batch(self, context: StepContext, rollouts: Rollouts) -> Prepared:
        (prompts, answers, rewards, metrics), config, group = rollouts, context.config, self.num_generations
        grouped = np.ma.masked_invalid(rewards.reshape(-1, group))
        advantages = np.zeros(config.total_batch_size * config.gradient_accumulation_steps, np.float32)
        advantages[: len(answers)] = self._advantages(grouped).ravel()

        sequences: list[list[Tokens]] = [[] for _ in advantages]
        for index, answer in enumerate(answers):
            ids = np.array(prompts[index // group] + answer.token_ids)
            counts = not (self.mask_truncated_completions and answer.truncated)
            sequences[index].append(Tokens(ids, counts & (np.arange(len(ids)) >= len(prompts[index // group]))))
        batch = assemble(sequences, config.sequence_length) | {"advantage": advantages}
        batch = pack_step(batch, 1, config, context.model)
        if self.beta:
            batch["reference"] = map_rows(self._log_probs, context.auxiliary.reference, batch, config, packed=True)
        if self.num_iterations > 1:
            batch["sampled"] = map_rows(self._log_probs, context.model, batch, config, packed=True)
        means = {
            "reward_std": float(np.ma.filled(grouped.std(1, ddof=1).mean(), np.nan)),
            "completion_length": float(np.mean([len(answer.token_ids) for answer in answers])),
        }
        return Prepared(batch, metrics | means)

    def largest_batch(self, context: StepContext) -> Batch:
        wanted = {"advantage": True, "reference": self.beta, "sampled": self.num_iterations > 1}
        return empty_batch(context.config, floats=[name for name in wanted if wanted[name]])

    def weight(self, batch: DeviceBatch) -> Array:
        if self.loss_type == "dapo":
            return batch["trained"].sum()
        return ((batch["segment_ids"] > 0) & (batch["positions"] == 0)).sum()

    def __call__(self, model: CausalLM, batch: DeviceBatch, remat: bool) -> Terms:
        output, advantage = model.forward(inputs_of(batch), remat=remat), batch["advantage"]
        policy = self._token_log_probs(model, output.hidden, batch)
        log_ratio = policy - batch.get("sampled", jax.lax.stop_gradient(policy))
        ratio = jnp.exp(_answer_means(log_ratio, batch) if self.loss_type == "gspo" else log_ratio)
        clipped = ratio.clip(1 - self.epsilon, 1 + (self.epsilon_high or self.epsilon))
        is_clipped = clipped * advantage < ratio * advantage
        loss = -self._total(jnp.where(is_clipped, clipped, ratio) * advantage, batch)
        metrics = {"clip_ratio": self._total(is_clipped, batch)} if self.num_iterations > 1 else {}
        if self.beta:
            gap = batch["reference"] - policy
            metrics["kl"] = self._total(jnp.exp(log_ratio) * (jnp.expm1(gap) - gap), batch)
            loss += self.beta * metrics["kl"]
        return Terms(loss, metrics, output.balance_loss)

    def _advantages(self, rewards: np.ma.MaskedArray) -> np.ndarray:
        """`rewards` has a row for each prompt. As in TRL, an answer with no reward gets no advantage."""
        centred = rewards - rewards.mean(1, keepdims=True)
        if self.scale_rewards != "none":
            centred /= rewards.std(1 if self.scale_rewards == "group" else None, ddof=1, keepdims=True) + 1e-4
        return centred.filled(0)

    def _total(self, values: Array, batch: DeviceBatch) -> Array:
        """Sum over the answers' tokens. The loss types differ in the weight of each token."""
        if self.loss_type == "dapo":
            return jnp.where(batch["trained"], values, 0.0).sum()
        lengths = per_sequence(batch["trained"], batch["segment_ids"], 1).clip(1)
        sums = per_sequence(jnp.where(batch["trained"], values, 0.0), batch["segment_ids"], 1)
        return (sums / (self.max_completion_length if self.loss_type == "dr_grpo" else lengths)).sum()

    def _log_prob(self, head: VocabularyHead, hidden: Array, targets: Array) -> Array:
        tempered: Any = lambda states: head(states) / self.temperature  # noqa: E731
        return log_prob(tempered, hidden, targets)

    def _log_probs(self, model: CausalLM, batch: DeviceBatch) -> Array:
        return self._token_log_probs(model, model.forward(inputs_of(batch)).hidden, batch)

    def _token_log_probs(self, model: CausalLM, hidden: Array, batch: DeviceBatch) -> Array:
        before, head = jnp.roll(hidden, 1, axis=1), model.vocabulary_head()
        return map_tokens(self._log_prob, head, before, batch["input_ids"], batch["trained"], model.runtime.layout)


def _answer_means(values: Array, batch: DeviceBatch) -> Array:
    """Return, at each token, the mean over its answer. `values` are 0 outside the answers."""
    segments = batch["segment_ids"]
    means = per_sequence(values, segments, 1) / per_sequence(batch["trained"], segments, 1).clip(1)
    return jnp.take_along_axis(means.reshape(len(segments), -1), (segments - 1).clip(0), axis=1)
