"""How long a run is, its learning rate at each step, and the steps at which it evaluates and saves."""

import math
from dataclasses import dataclass

from elm.config import TrainerConfig
from elm.data import Batches


@dataclass(frozen=True)
class Schedule:
    config: TrainerConfig
    steps_per_epoch: int

    @classmethod
    def of(cls, config: TrainerConfig, batches: Batches) -> "Schedule":
        return cls(config, batches.steps_per_epoch * (config.num_iterations or 1))

    @property
    def total_steps(self) -> int:
        return self.config.max_training_steps or math.ceil(self.config.num_train_epochs * self.steps_per_epoch)

    @property
    def warmup_steps(self) -> int:
        return self.config.warmup_steps or math.ceil(self.total_steps * (self.config.warmup_ratio or 0))

    def learning_rate(self, step: int) -> float:
        """Return the learning rate after `step` finished steps, as transformers computes it."""
        config, warmup = self.config, self.warmup_steps
        assert config.learning_rate != "auto"
        if step < warmup:
            return config.learning_rate * step / warmup
        progress = (step - warmup) / max(1, self.total_steps - warmup)
        shapes = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        floor = config.min_learning_rate_ratio
        return config.learning_rate * (floor + (1 - floor) * shapes[config.scheduler])

    def logs(self, step: int) -> bool:
        return self._is_due(step, self.config.log_steps, None)

    def evaluates(self, step: int) -> bool:
        return self._is_due(step, self.config.evaluation_steps, self.config.evaluations_per_epoch)

    def saves(self, step: int) -> bool:
        return self._is_due(step, self.config.save_steps, self.config.saves_per_epoch)

    def _is_due(self, step: int, period: int | None, per_epoch: int | None) -> bool:
        if step == self.total_steps or (period and step % period == 0):
            return True
        # Counted so that one of them falls on each epoch's last step.
        before, after = (done * (per_epoch or 0) // self.steps_per_epoch for done in (step - 1, step))
        return after > before
