"""A run's best evaluation so far. It follows from the logged metrics, so a resumed run needs no more state."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from elm.config import TrainerConfig

_LOWER_IS_BETTER = {"eval_loss", "eval_mae", "eval_wer", "eval_cer"}


class BestTracker:
    def __init__(self, config: TrainerConfig, history: Iterable[Mapping[str, Any]] = ()) -> None:
        self.metric = config.keep_best or "eval_loss"
        self._patience = config.early_stopping_patience
        self.values: dict[int, float | None] = {}
        """By step. None is how a value that is not finite is logged."""
        for line in history:
            self.add(line["step"], line)

    def add(self, step: int, metrics: Mapping[str, Any]) -> None:
        if self.metric in metrics:
            self.values[step] = metrics[self.metric]

    @property
    def ranking(self) -> list[int]:
        """The evaluated steps, best first and of equals the earliest. Step 0 has no checkpoint, and is left out."""
        return sorted(filter(None, self.values), key=self._cost)

    @property
    def step(self) -> int | None:
        return next(iter(self.ranking), None)

    @property
    def is_out_of_patience(self) -> bool:
        if self._patience is None or (best := self.step) is None:
            return False
        return sum(step > best for step in self.values) >= self._patience

    def is_worse_than_start(self, step: int) -> bool:
        return 0 in self.values and self._cost(step) > self._cost(0)

    def _cost(self, step: int) -> float:
        value = self.values[step]
        if value is None or not math.isfinite(value):
            return math.inf
        return value if self.metric in _LOWER_IS_BETTER else -value
