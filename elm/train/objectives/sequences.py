"""What objectives that judge whole sequences share."""

from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from elm.data import Batch
from elm.train.companions import log_probs_of, map_rows
from elm.train.objectives.base import DeviceBatch, Objective, Stage, empty_batch
from elm.train.rows import pack_step, per_sequence


class SequenceObjective(Objective):
    """A mean over examples, which are packed anew in each step."""

    packs_step = True
    metrics = ("accuracy", "margin")
    token_values: ClassVar[tuple[str, ...]] = ()
    """What `prepare` adds for each token, beside the reference's log-probability."""

    def largest_batch(self, stage: Stage) -> Batch:
        floats = (*self.token_values, *(need for need in self.needs if need == "reference"))
        return empty_batch(stage.config, packed=self.rows_per_example, floats=floats)

    def pack(self, stage: Stage, batch: Batch) -> Batch:
        """With the reference's log-probability of each trained token, where there is a reference."""
        batch = pack_step(batch, self.rows_per_example, stage.config, stage.model)
        if "reference" in self.needs:
            batch["reference"] = map_rows(log_probs_of, stage.companions.reference, batch, stage.config, packed=True)
        return batch

    def sums(self, batch: DeviceBatch, values: Array) -> Array:
        """[examples, sequences], over the trained tokens."""
        return per_sequence(jnp.where(batch["trained"], values, 0), batch["segment_ids"], self.rows_per_example)

    def means(self, batch: DeviceBatch, values: Array) -> Array:
        return self.sums(batch, values) / self.sums(batch, batch["trained"]).clip(1)

    def total(self, batch: DeviceBatch, values: Array) -> Array:
        """The sum of one value for each example."""
        return jnp.where(self.sums(batch, batch["trained"])[:, 0] > 0, values, 0.0).sum()

    def weight(self, batch: DeviceBatch) -> Array:
        return self.total(batch, jnp.ones(()))

    def compare(self, batch: DeviceBatch, rewards: Array) -> dict[str, Array]:
        """The metrics of pairs, from the rewards of the chosen and the rejected."""
        chosen, rejected = rewards.T
        values = {
            "accuracy": chosen > rejected,
            "margin": chosen - rejected,
            "chosen_reward": chosen,
            "rejected_reward": rejected,
        }
        return {name: self.total(batch, value) for name, value in values.items()}
