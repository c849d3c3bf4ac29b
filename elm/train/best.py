"""A run's best evaluation so far. It follows from the logged metrics, so a resumed run needs no more state."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from elm.config import TrainerConfig

_LOWER_IS_BETTER = {"loss", "mae", "mse", "wer", "cer", "kl", "perplexity"}
_LOWER_IS_BETTER |= {"word_perplexity", "byte_perplexity", "bits_per_byte", "brier_score", "ter"}  # From lm-eval.


class Score(NamedTuple):
    name: str
    value: float
    """NaN if the logged value was not finite."""
    higher_is_better: bool


def is_higher_better(metric: str) -> bool:
    return metric.removeprefix("eval_").partition(",")[0] not in _LOWER_IS_BETTER


def run_score(config: TrainerConfig, lines: Iterable[Mapping[str, Any]]) -> Score | None:
    """Return the score that ranks a run, from the `lines` logged up to its exported step, or None without any.

    That is `keep_best`, or else the objective's metric on `data.eval`, or else on the last interval of training.
    """
    metric, trained = config.objective_defaults.metric, [line for line in lines if line["step"]]
    for name in (config.keep_best or f"eval_{metric}", metric):
        if values := [line[name] for line in trained if name in line]:
            return Score(name, math.nan if values[-1] is None else values[-1], is_higher_better(name))
    return None


class BestTracker:
    def __init__(self, config: TrainerConfig, history: Iterable[Mapping[str, Any]] = ()) -> None:
        watched = config.objective_defaults.metric if config.conventions.stops_by_objective_metric else "loss"
        self.metric = config.keep_best or f"eval_{watched}"
        self._patience = config.early_stopping_patience
        self.values: dict[int, float | None] = {}
        """The metric at each step. A value that is not finite is logged as None."""
        for line in history:
            self.add(line["step"], line)

    def add(self, step: int, metrics: Mapping[str, Any]) -> None:
        if self.metric in metrics:
            self.values[step] = metrics[self.metric]

    @property
    def ranking(self) -> list[int]:
        """The evaluated steps, best first, with ties going to the earliest. Step 0 has no checkpoint to keep."""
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
        return -value if is_higher_better(self.metric) else value
