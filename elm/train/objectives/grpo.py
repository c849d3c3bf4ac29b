"""Group relative policy optimization (Shao et al., 2024), with one update for each rollout and a mean over tokens."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from elm.config.schema.objectives import RewardConfig
from elm.data import Batch, Batches, RowEncoder, Tokens
from elm.data.batches import assemble
from elm.data.tasks import prompt_encoder
from elm.models.causal_lm import CausalLM, VocabularyHead
from elm.models.log_probs import log_prob
from elm.ops.token_chunks import map_tokens, sum_tokens
from elm.train.companions import map_rows
from elm.train.objectives.base import DeviceBatch, Objective, Prepared, Stage, Terms, empty_batch, inputs_of
from elm.train.rewards import total_rewards
from elm.train.rows import pack_step


@dataclass(frozen=True)
class Grpo(Objective):
    beta: float
    num_generations: int
    max_completion_length: int
    temperature: float
    rewards: tuple[RewardConfig, ...]

    packs_step = True

    @property
    def encoder(self) -> RowEncoder:
        columns = tuple(reward.exact_answer.lower() for reward in self.rewards if reward.exact_answer)
        return prompt_encoder(self.max_completion_length, columns)

    @property
    def needs(self) -> tuple[str, ...]:
        return ("rollout", "rewards", "reference") if self.beta else ("rollout", "rewards")

    def examples_per_step(self, sequences: int) -> int:
        return sequences // self.num_generations

    def prepare(self, stage: Stage, batches: Batches, step: int) -> Prepared:
        batch, config, group = batches[step], stage.config, self.num_generations
        prompts = [ids[real > 0].tolist() for ids, real in zip(batch["input_ids"], batch["segment_ids"], strict=True)]
        prompts = list(filter(None, prompts))
        seeds = np.random.SeedSequence([config.seed, step]).generate_state(len(prompts)).tolist()
        assert stage.companions.rollout is not None
        answers = stage.companions.rollout(stage.model, prompts, seeds)
        rows = [row for row in batches.values(step) for _ in range(group)]
        rewards, metrics = total_rewards(stage.companions.rewards, rows, answers)
        grouped = rewards.reshape(-1, group)
        spread = grouped.std(1, ddof=1, keepdims=True)
        advantages = np.zeros(len(batch["input_ids"]) * group, np.float32)
        advantages[: len(answers)] = ((grouped - grouped.mean(1, keepdims=True)) / (spread + 1e-4)).ravel()

        sequences: list[list[Tokens]] = [[] for _ in advantages]
        for at, answer in enumerate(answers):
            ids = np.array(prompts[at // group] + answer.token_ids)
            sequences[at].append(Tokens(ids, np.arange(len(ids)) >= len(prompts[at // group])))
        batch = assemble(sequences, config.max_length) | {"advantage": advantages}
        batch = pack_step(batch, 1, config, stage.model)
        if self.beta:
            batch["reference"] = map_rows(self._log_probs, stage.companions.reference, batch, config, packed=True)
        length = np.mean([len(answer.token_ids) for answer in answers])
        return Prepared(batch, metrics | {"reward_std": float(spread.mean()), "completion_length": float(length)})

    def largest_batch(self, stage: Stage) -> Batch:
        return empty_batch(stage.config, floats=("advantage", "reference") if self.beta else ("advantage",))

    def weight(self, batch: DeviceBatch) -> Array:
        return batch["trained"].sum()

    def __call__(self, model: CausalLM, batch: DeviceBatch, remat: bool) -> Terms:
        output, trained = model.forward(inputs_of(batch), remat=remat), batch["trained"]
        before, extras = (
            jnp.roll(output.hidden, 1, axis=1),
            (batch["input_ids"], batch["advantage"], batch.get("reference")),
        )
        loss = sum_tokens(self._token_loss, model.vocabulary_head(), before, extras, trained, model.runtime.layout)
        # Each ratio is 1, so whatever the loss holds beside the advantages is the penalty.
        metrics = {"kl": (loss + (batch["advantage"] * trained).sum()) / self.beta} if self.beta else {}
        return Terms(loss + output.balance_loss * self.weight(batch), metrics)

    def _token_loss(self, head: VocabularyHead, hidden: Array, extras: Any) -> Array:
        targets, advantage, reference = extras
        policy = self._log_prob(head, hidden, targets)
        penalty = self.beta * (jnp.expm1(reference - policy) - (reference - policy)) if self.beta else 0
        return jnp.exp(policy - jax.lax.stop_gradient(policy)) * (penalty - advantage)

    def _log_prob(self, head: Any, hidden: Array, targets: Array) -> Array:
        tempered: Any = lambda states: head(states) / self.temperature  # noqa: E731
        return log_prob(tempered, hidden, targets)

    def _log_probs(self, model: CausalLM, batch: DeviceBatch) -> Array:
        before, head = jnp.roll(model.forward(inputs_of(batch)).hidden, 1, axis=1), model.vocabulary_head()
        return map_tokens(self._log_prob, head, before, batch["input_ids"], batch["trained"], model.runtime.layout)
